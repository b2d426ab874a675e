// A card's memory is the host's, with a limit. Each process counts its own.
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "stub.h"

namespace {

struct Range {
  size_t bytes;
  cudaMemoryType type;
  int device;
};

std::mutex& guard = *new std::mutex;
auto& ranges = *new std::map<char*, Range>;
std::atomic<size_t> used[MOST_CARDS];

size_t mebibytes(const char* variable, size_t usual) {
  const char* given = getenv(variable);
  return (given ? atol(given) : usual) << 20;
}

cudaError_t allocate(void** start, size_t bytes, cudaMemoryType type) {
  open_context();
  if (type == cudaMemoryTypeDevice && !take_memory(current_device(), bytes)) return fail(cudaErrorMemoryAllocation);
  *start = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*start == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  note_range(*start, bytes, type, current_device());
  return cudaSuccess;
}

cudaError_t release(void* start) {
  if (!start) return cudaSuccess;
  std::lock_guard lock(guard);
  auto entry = ranges.extract(static_cast<char*>(start));
  if (!entry) return fail(cudaErrorInvalidValue);
  if (entry.mapped().type == cudaMemoryTypeDevice) give_memory(entry.mapped().device, entry.mapped().bytes);
  munmap(start, entry.mapped().bytes + 1);
  return cudaSuccess;
}

bool may_pin(size_t bytes) {
  std::lock_guard lock(guard);
  for (auto& [start, range] : ranges) bytes += range.type == cudaMemoryTypeHost ? range.bytes : 0;
  return bytes <= mebibytes("FAKE_GPUS_PINNED_MIB", 1 << 30);
}

}  // namespace

size_t card_bytes() { return mebibytes("FAKE_GPUS_MIB", 24000); }
size_t used_memory(int device) { return used[device]; }
void give_memory(int device, size_t bytes) { used[device] -= bytes; }

bool take_memory(int device, size_t bytes) {
  if (used[device] + bytes > card_bytes()) return false;
  used[device] += bytes;
  return true;
}

void note_range(void* start, size_t bytes, cudaMemoryType type, int device) {
  std::lock_guard lock(guard);
  ranges[static_cast<char*>(start)] = {bytes, type, device};
}

void forget_range(void* start) {
  std::lock_guard lock(guard);
  ranges.erase(static_cast<char*>(start));
}

extern "C" {

cudaError_t cudaMalloc(void** start, size_t bytes) { return allocate(start, bytes, cudaMemoryTypeDevice); }
cudaError_t cudaMallocManaged(void** start, size_t bytes, unsigned) {
  return allocate(start, bytes, cudaMemoryTypeManaged);
}

cudaError_t cudaFree(void* start) {
  open_context();
  return release(start);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  open_context();
  *total = card_bytes();
  *free = *total - used_memory(current_device());
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) {
  return may_pin(bytes) ? allocate(start, bytes, cudaMemoryTypeHost) : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaFreeHost(void* start) { return release(start); }

cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) {
  open_context();
  if (!may_pin(bytes)) return fail(cudaErrorMemoryAllocation);
  note_range(start, bytes, cudaMemoryTypeHost, current_device());
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* start) {
  forget_range(start);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  std::lock_guard lock(guard);
  *found = {};
  char* address = static_cast<char*>(const_cast<void*>(pointer));
  if (auto next = ranges.upper_bound(address); next != ranges.begin()) {
    if (auto& [start, range] = *--next; address < start + range.bytes) {
      found->type = range.type;
      found->device = range.device;
    }
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  finish_stream(stream);
  memmove(target, source, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(target, source, bytes, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  finish_stream(stream);
  memset(target, value, bytes);
  return cudaSuccess;
}

}  // extern "C"
