// NCCL on Unix sockets, so that torch's own ProcessGroupNCCL runs on top. As in NCCL there are no tags, and an
// operation holds its stream until the peer has matched it. Unlike NCCL, it reports a message of the wrong length.
#include <nccl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "stub.h"

struct ncclComm {
  int rank, device;
  std::vector<int> sockets;  // by peer
  std::atomic<ncclResult_t> error = ncclSuccess;
};

namespace {

constexpr size_t COMMUNICATOR_BYTES = 32 << 20;  // of the card, outside torch's allocator
constexpr int JOIN_SECONDS = 120;

using Work = std::function<void()>;
using Bytes = std::vector<char>;

thread_local int group_depth = 0;
thread_local std::vector<std::pair<cudaStream_t, Work>> grouped;

// Joining

sockaddr_un address_of(const ncclUniqueId& id, int rank) {
  sockaddr_un address = {AF_UNIX, {}};  // the leading zero of its path keeps it out of the file system
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "fake-nccl-%.40s-%d", id.internal, rank);
  return address;
}

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

int call(const sockaddr_un& address) {
  for (int tries = 0; tries < 200 * JOIN_SECONDS; ++tries, usleep(5000)) {
    int link = new_socket();
    if (connect(link, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) return link;
    close(link);
  }
  return -1;
}

bool put(int link, const void* data, size_t bytes) {
  for (ssize_t done; bytes; data = static_cast<const char*>(data) + done, bytes -= done) {
    if ((done = send(link, data, bytes, MSG_NOSIGNAL)) < 0 && errno == EINTR) done = 0;
    if (done < 0) return false;
  }
  return true;
}

bool get(int link, void* data, size_t bytes) {
  for (ssize_t done; bytes; data = static_cast<char*>(data) + done, bytes -= done) {
    if ((done = recv(link, data, bytes, 0)) == 0 || (done < 0 && errno != EINTR)) return false;
    done = std::max<ssize_t>(done, 0);
  }
  return true;
}

// Each rank calls those below it, and is called by those above.
bool join(ncclComm* comm, const ncclUniqueId& id) {
  int listener = new_socket(), size = comm->sockets.size();
  sockaddr_un own = address_of(id, comm->rank);
  bool ok = bind(listener, reinterpret_cast<sockaddr*>(&own), sizeof own) == 0 && listen(listener, size) == 0;
  for (int peer = 0; ok && peer < comm->rank; ++peer)
    ok = put(comm->sockets[peer] = call(address_of(id, peer)), &comm->rank, sizeof comm->rank);
  for (int peer, called = comm->rank + 1; ok && called < size; ++called) {
    int link = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    if ((ok = get(link, &peer, sizeof peer))) comm->sockets[peer] = link;
  }
  close(listener);
  return ok;
}

// Messages

void send_to(ncclComm* comm, int peer, const void* data, size_t bytes) {
  int link = comm->sockets[peer];
  if (!put(link, &bytes, sizeof bytes) || !put(link, data, bytes)) comm->error = ncclRemoteError;
}

void receive_from(ncclComm* comm, int peer, void* data, size_t bytes) {
  size_t sent = 0;
  if (!get(comm->sockets[peer], &sent, sizeof sent) || (sent == bytes && !get(comm->sockets[peer], data, bytes))) {
    comm->error = ncclRemoteError;
  } else if (sent != bytes) {
    fprintf(stderr, "fake NCCL: rank %d expected %zu bytes from rank %d, which sent %zu\n", comm->rank, bytes, peer, sent);
    comm->error = ncclInvalidUsage;
  }
}

// Every rank's bytes, in the order of the ranks.
Bytes gather(ncclComm* comm, const void* own, size_t bytes) {
  int size = comm->sockets.size();
  Bytes all(size * bytes);
  memcpy(all.data() + comm->rank * bytes, own, bytes);
  for (int source = 0; source < size; ++source) {
    if (source != comm->rank) receive_from(comm, source, all.data() + source * bytes, bytes);
    for (int peer = 0; source == comm->rank && peer < size; ++peer)
      if (peer != source) send_to(comm, peer, own, bytes);
  }
  return all;
}

ncclResult_t launch(ncclComm* comm, cudaStream_t stream, Work work) {
  if (comm->error != ncclSuccess) return comm->error;
  if (group_depth) grouped.emplace_back(stream, std::move(work));
  else enqueue(stream, std::move(work));
  return ncclSuccess;
}

// Arithmetic

struct Bfloat16 {
  uint16_t bits;
  Bfloat16(double value) {
    auto wide = std::bit_cast<uint32_t>(static_cast<float>(value));
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator double() const { return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16); }
};

// Calls `function` with a null pointer to the type's elements.
template <class Function>
auto with_type(ncclDataType_t type, Function function) {
  switch (type) {
    case ncclInt8: return function(static_cast<int8_t*>(nullptr));
    case ncclInt32: return function(static_cast<int32_t*>(nullptr));
    case ncclInt64: return function(static_cast<int64_t*>(nullptr));
    case ncclFloat16: return function(static_cast<_Float16*>(nullptr));
    case ncclBfloat16: return function(static_cast<Bfloat16*>(nullptr));
    case ncclFloat32: return function(static_cast<float*>(nullptr));
    case ncclFloat64: return function(static_cast<double*>(nullptr));
    default: return function(static_cast<uint8_t*>(nullptr));
  }
}

size_t bytes_of(size_t count, ncclDataType_t type) {
  return with_type(type, [&](auto* element) { return count * sizeof *element; });
}

double combine(double one, double other, ncclRedOp_t op) {
  if (op == ncclMax) return std::max(one, other);
  if (op == ncclMin) return std::min(one, other);
  return op == ncclProd ? one * other : one + other;
}

// Of the `count` elements of every rank, `kept` from the `first` on go into the result.
void reduce(ncclComm* comm, const void* own, void* result, size_t count, size_t first, size_t kept, ncclDataType_t type,
            ncclRedOp_t op) {
  Bytes all = gather(comm, own, bytes_of(count, type));
  size_t size = comm->sockets.size();
  with_type(type, [&]<class Element>(Element*) {
    auto* given = reinterpret_cast<Element*>(all.data()) + first;
    for (size_t index = 0; index < kept; ++index) {
      double total = given[index];
      for (size_t rank = 1; rank < size; ++rank) total = combine(total, given[rank * count + index], op);
      static_cast<Element*>(result)[index] = Element(op == ncclAvg ? total / size : total);
    }
  });
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%d-%x", getpid(), std::random_device()());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int rank) {
  open_context();
  if (!take_memory(current_device(), COMMUNICATOR_BYTES)) return ncclUnhandledCudaError;
  *made = new ncclComm{rank, current_device(), std::vector<int>(size, -1)};
  return join(*made, id) ? ncclSuccess : ncclRemoteError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(made, size, id, rank);
}

// Work that is under way still refers to the communicator, so it is never deleted.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  for (int link : comm->sockets) shutdown(link, SHUT_RDWR);
  give_memory(comm->device, COMMUNICATOR_BYTES);
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t) {
  finish_all_streams();
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommAbort(comm); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->sockets.size();
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

// A group's work runs in its order, which is enough for all that does not batch its sends and receives.
ncclResult_t ncclGroupEnd() {
  if (--group_depth) return ncclSuccess;
  for (auto& [stream, work] : grouped) enqueue(stream, std::move(work));
  grouped.clear();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return launch(comm, stream, [=] { send_to(comm, peer, data, bytes_of(count, type)); });
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return launch(comm, stream, [=] { receive_from(comm, peer, data, bytes_of(count, type)); });
}

ncclResult_t ncclAllGather(const void* own, void* result, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return launch(comm, stream, [=] { std::ranges::copy(gather(comm, own, bytes_of(count, type)), (char*)result); });
}

ncclResult_t ncclBroadcast(const void* own, void* result, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  return launch(comm, stream, [=] { memcpy(result, gather(comm, own, bytes).data() + root * bytes, bytes); });
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclAllReduce(const void* own, void* result, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return launch(comm, stream, [=] { reduce(comm, own, result, count, 0, count, type, op); });
}

ncclResult_t ncclReduceScatter(const void* own, void* result, size_t kept, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  size_t count = kept * comm->sockets.size();
  return launch(comm, stream, [=] { reduce(comm, own, result, count, kept * comm->rank, kept, type, op); });
}

}  // extern "C"
