// The cards: RTX 4090s, their numbers, their contexts and the errors of each thread.
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <vector>

#include "stub.h"

namespace {

constexpr int USUAL_CARDS = 2;
constexpr int MAJOR = 8, MINOR = 9, MULTIPROCESSORS = 128;

thread_local int device_of_thread = 0;
thread_local cudaError_t last_error = cudaSuccess;
std::atomic<bool> contexts[MOST_CARDS];

std::vector<int> read_visible_cards() {
  const char* named = getenv("CUDA_VISIBLE_DEVICES");
  std::vector<int> cards;
  for (int card = 0; !named && card < USUAL_CARDS; ++card) cards.push_back(card);
  std::istringstream words(named ? named : "");
  for (std::string word; getline(words, word, ',') && isdigit(word[0]);) cards.push_back(stoi(word));
  return cards;
}

// Like the driver, it reads the variable once: when CUDA is first asked for anything.
const std::vector<int>& visible_cards() {
  static const auto* cards = new std::vector<int>(read_visible_cards());
  return *cards;
}

bool is_visible(int device) { return 0 <= device && device < visible_devices(); }

}  // namespace

cudaError_t fail(cudaError_t error) { return last_error = error; }
int current_device() { return device_of_thread; }
int visible_devices() { return visible_cards().size(); }
bool has_context(int device) { return contexts[device]; }

void open_context() {
  if (contexts[device_of_thread].exchange(true)) return;
  const char* path = getenv("FAKE_GPUS_CONTEXTS");
  if (FILE* log = path ? fopen(path, "a") : nullptr) {
    fprintf(log, "%d %d\n", getpid(), visible_cards()[device_of_thread]);
    fclose(log);
  }
}

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible_devices();
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  *device = device_of_thread;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!is_visible(device)) return fail(cudaErrorInvalidDevice);
  device_of_thread = device;
  open_context();  // as it does since CUDA 12
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int device) {
  if (!is_visible(device)) return fail(cudaErrorInvalidDevice);
  *card = {};
  strcpy(card->name, "NVIDIA GeForce RTX 4090");
  card->uuid.bytes[0] = card->pciBusID = visible_cards()[device] + 1;
  card->totalGlobalMem = card_bytes();
  card->major = MAJOR;
  card->minor = MINOR;
  card->multiProcessorCount = MULTIPROCESSORS;
  card->warpSize = 32;
  card->maxThreadsPerBlock = 1024;
  card->maxThreadsPerMultiProcessor = 1536;
  card->sharedMemPerBlock = 48 << 10;
  card->sharedMemPerBlockOptin = 99 << 10;
  for (int axis = 0; axis < 3; ++axis) {
    card->maxGridSize[axis] = 65535;
    card->maxThreadsDim[axis] = 1024;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = MAJOR; break;
    case cudaDevAttrComputeCapabilityMinor: *value = MINOR; break;
    case cudaDevAttrMultiProcessorCount: *value = MULTIPROCESSORS; break;
    default: *value = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}

// No kernel can run. One that the Python side has not replaced must fail, and not be skipped.
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return fail(cudaErrorNoKernelImageForDevice);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  return fail(cudaErrorNoKernelImageForDevice);
}
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, void*) { return fail(cudaErrorNoKernelImageForDevice); }

// NVML counts the host's cards, hidden ones too, and does not start CUDA.
int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }

int nvmlDeviceGetCount_v2(int* count) {
  *count = getenv("CUDA_VISIBLE_DEVICES") ? MOST_CARDS : USUAL_CARDS;
  return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** handle) {
  *handle = contexts;
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
  *count = 0;
  return 0;
}

int nvmlDeviceGetGpuFabricInfoV() { return 0; }  // what the caller has put in says that there is no fabric

// torch only checks that these are there.
constexpr int NOT_SUPPORTED = 3;
int nvmlDeviceGetNvLinkRemoteDeviceType() { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NOT_SUPPORTED; }
int nvmlSystemGetCudaDriverVersion_v2() { return NOT_SUPPORTED; }

}  // extern "C"
