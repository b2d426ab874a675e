// Kernels and copies run at once, on the thread that launches them. Only NCCL's work is queued, so whatever is to
// follow that on a stream holds up its host thread until it is done.
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "stub.h"

using Clock = std::chrono::steady_clock;

struct CUstream_st {
  std::deque<std::function<void()>> queue;  // the first is under way
  size_t finished = 0;
};

struct CUevent_st {
  cudaStream_t stream = nullptr;
  size_t after = 0;  // so many works of that stream
  Clock::time_point time;
};

namespace {

using Lock = std::unique_lock<std::mutex>;

std::mutex& guard = *new std::mutex;
auto& progress = *new std::condition_variable;
auto& busy = *new std::vector<cudaStream_t>;
auto* default_streams = new CUstream_st[MOST_CARDS];
void (*on_wait)(const char* what);

cudaStream_t named(cudaStream_t stream) { return stream ? stream : &default_streams[current_device()]; }
bool is_reached(cudaEvent_t event) { return !event->stream || event->stream->finished >= event->after; }

void work_off(cudaStream_t stream) {
  Lock lock(guard);
  while (!stream->queue.empty()) {
    auto work = stream->queue.front();
    lock.unlock();
    work();
    lock.lock();
    stream->queue.pop_front();
    ++stream->finished;
    progress.notify_all();
  }
  std::erase(busy, stream);
  progress.notify_all();
}

void reach(cudaEvent_t event) {
  Lock lock(guard);
  progress.wait(lock, [&] { return is_reached(event); });
}

void tell_of_wait(const char* what) {
  open_context();
  if (on_wait) on_wait(what);
}

}  // namespace

void enqueue(cudaStream_t stream, std::function<void()> work) {
  Lock lock(guard);
  stream = named(stream);
  stream->queue.push_back(std::move(work));
  if (stream->queue.size() == 1) {
    busy.push_back(stream);
    std::thread(work_off, stream).detach();
  }
}

void finish_stream(cudaStream_t stream) {
  Lock lock(guard);
  progress.wait(lock, [&] { return named(stream)->queue.empty(); });
}

void finish_all_streams() {
  Lock lock(guard);
  progress.wait(lock, [] { return busy.empty(); });
}

extern "C" {

// For the Python side.
void fake_on_wait(void (*function)(const char*)) { on_wait = function; }

// As after a real launch, torch hears of an error that an earlier call has left behind.
cudaError_t fake_launch(cudaStream_t stream) {
  open_context();
  finish_stream(stream);
  return cudaGetLastError();
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  open_context();
  *stream = new CUstream_st;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  Lock lock(guard);
  return named(stream)->queue.empty() ? cudaSuccess : fail(cudaErrorNotReady);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  tell_of_wait("a stream");
  finish_stream(stream);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  tell_of_wait("the device");
  finish_all_streams();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t event, unsigned) {
  reach(event);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  open_context();
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status, unsigned long long*, cudaGraph_t*,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  open_context();
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Lock lock(guard);
  stream = named(stream);
  *event = {stream, stream->finished + stream->queue.size(), Clock::now()};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock lock(guard);
  return is_reached(event) ? cudaSuccess : fail(cudaErrorNotReady);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  tell_of_wait("an event");
  reach(event);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return cudaSuccess;
}

}  // extern "C"
