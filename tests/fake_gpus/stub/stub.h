// What the parts of the stub share. The library is preloaded, so its functions hide those of the CUDA runtime and of
// NCCL. It also stands in for the driver and for NVML.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>

constexpr int MOST_CARDS = 16;

// Sets this thread's last error, and returns it.
cudaError_t fail(cudaError_t error);

// The index of this thread's device among those that the process sees.
int current_device();
int visible_devices();
bool has_context(int device);

// Whatever needs a context calls this. It notes the first one on each card in the file $FAKE_GPUS_CONTEXTS.
void open_context();

// A card's memory, of which there are $FAKE_GPUS_MIB. `take_memory` is false if there is not enough.
size_t card_bytes();
bool take_memory(int device, size_t bytes);
void give_memory(int device, size_t bytes);
size_t used_memory(int device);

// For `cudaPointerGetAttributes`.
void note_range(void* start, size_t bytes, cudaMemoryType type, int device);
void forget_range(void* start);

// Has the stream's own thread do the work, after what it has been given before.
void enqueue(cudaStream_t stream, std::function<void()> work);
void finish_stream(cudaStream_t stream);
void finish_all_streams();
