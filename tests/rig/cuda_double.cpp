// A test double of the CUDA runtime, the driver and cuBLAS: one H100 whose memory is the host's.
//
// It runs no kernel. `install` points PyTorch's imports of those libraries here, so it may follow `import torch`.
// The library is named libcuda.so.1, which is how PyTorch comes to find the few driver calls that it looks up.

#include <c10/cuda/CUDACachingAllocator.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>

namespace {

constexpr size_t kMemoryBytes = size_t{80} << 30;
constexpr size_t kSmallBytes = 1 << 20;  // with no arithmetic, larger fills and copies would only commit pages

std::atomic<bool> computing{true};
std::atomic<long> launches{0};
std::atomic<uintptr_t> handles{0x1000};
thread_local int current_device = 0;
thread_local bool launches_allowed = false;
thread_local cudaError_t last_error = cudaSuccess;
std::mutex mutex;
auto& segments = *new std::map<const char*, size_t>;  // never destroyed: tensors are freed during exit

int succeed() { return 0; }
int refuse() { return cudaErrorNotSupported; }

int new_handle(uintptr_t* handle) {
  *handle = handles += 0x10;
  return 0;
}

// While numbers matter, a launch that nothing computes must be an error and not a wrong result.
int launch() {
  ++launches;
  return computing && !launches_allowed ? last_error = cudaErrorNotSupported : cudaSuccess;
}

int take_error() { return std::exchange(last_error, cudaSuccess); }
int peek_error() { return last_error; }

template <int value>
int give(int* result) {
  *result = value;
  return 0;
}

template <int value>
int give_second(void*, int* result) {
  return give<value>(result);
}

int count_devices(int* count) {
  const char* asked = getenv("RIG_GPUS");
  *count = asked ? atoi(asked) : 1;
  return 0;
}

int get_device(int* device) {
  *device = current_device;
  return 0;
}

int set_device(int device) {
  current_device = device;
  return 0;
}

int allocate(void** address, size_t bytes) {
  *address = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return cudaErrorMemoryAllocation;
  std::lock_guard lock(mutex);
  segments[static_cast<char*>(*address)] = bytes + 1;
  return 0;
}

int release(char* address) {
  std::lock_guard lock(mutex);
  if (auto segment = segments.extract(address)) munmap(address, segment.mapped());
  return 0;
}

int allocate_pinned(void** address, size_t bytes) { return posix_memalign(address, 512, bytes); }

int release_pinned(void* address) {
  free(address);
  return 0;
}

int copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  ++launches;
  if (computing || bytes <= kSmallBytes || kind == cudaMemcpyDeviceToHost) memmove(to, from, bytes);
  return 0;
}

int fill(void* address, int value, size_t bytes) {
  ++launches;
  if (computing || bytes <= kSmallBytes) memset(address, value, bytes);
  return 0;
}

int memory_info(size_t* free, size_t* total) {
  *free = *total = kMemoryBytes;
  return 0;
}

int pointer_attributes(cudaPointerAttributes* attributes, const char* address) {
  std::lock_guard lock(mutex);
  auto after = segments.upper_bound(address);
  bool on_device = after != segments.begin() && address < std::prev(after)->first + std::prev(after)->second;
  *attributes = {};
  attributes->type = on_device ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  return 0;
}

// The figures of an H100 SXM.
int properties(cudaDeviceProp* device, int) {
  *device = {};
  strcpy(device->name, "NVIDIA H100 80GB HBM3");
  device->major = 9;
  device->totalGlobalMem = kMemoryBytes;
  device->multiProcessorCount = 132;
  device->warpSize = 32;
  device->regsPerBlock = device->regsPerMultiprocessor = 65536;
  device->maxThreadsPerBlock = device->maxThreadsDim[0] = device->maxThreadsDim[1] = 1024;
  device->maxThreadsDim[2] = 64;
  device->maxThreadsPerMultiProcessor = 2048;
  device->maxBlocksPerMultiProcessor = 32;
  device->maxGridSize[0] = INT32_MAX;
  device->maxGridSize[1] = device->maxGridSize[2] = 65535;
  device->sharedMemPerBlock = 48 << 10;
  device->sharedMemPerBlockOptin = 227 << 10;
  device->sharedMemPerMultiprocessor = 228 << 10;
  device->l2CacheSize = 50 << 20;
  device->memoryBusWidth = 5120;
  device->unifiedAddressing = 1;
  return 0;
}

int attribute(int* value, cudaDeviceAttr which, int) {
  cudaDeviceProp device;
  properties(&device, 0);
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: *value = device.major; break;
    case cudaDevAttrMultiProcessorCount: *value = device.multiProcessorCount; break;
    case cudaDevAttrWarpSize: *value = device.warpSize; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = device.maxThreadsPerBlock; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = device.maxThreadsPerMultiProcessor; break;
    case cudaDevAttrMaxGridDimX: *value = device.maxGridSize[0]; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = device.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = device.sharedMemPerBlockOptin; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = device.sharedMemPerMultiprocessor; break;
    case cudaDevAttrGlobalMemoryBusWidth: *value = device.memoryBusWidth; break;
    case cudaDevAttrClockRate: *value = 1980000; break;
    case cudaDevAttrMemoryClockRate: *value = 2619000; break;
    default: *value = 0;
  }
  return 0;
}

int function_attributes(cudaFuncAttributes* attributes) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  return 0;
}

int priority_range(int* least, int* greatest) { return give<0>(least) + give<-5>(greatest); }

int elapsed_ms(float* ms) {
  *ms = 1;
  return 0;
}

int choose_algorithm(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) { return give<1>(found); }

int driver_entry_point(const char* name, void** function, unsigned, unsigned long long, int* status) {
  *function = reinterpret_cast<void*>(strcmp(name, "cuTensorMapEncodeTiled") ? refuse : succeed);
  return status ? give<cudaDriverEntryPointSuccess>(status) : 0;
}

struct Entry {
  void* function;
  template <class Function>
  Entry(Function* function) : function(reinterpret_cast<void*>(function)) {}
};

// A name that ends in '*' is a prefix, and the longest match wins. A null entry is left to the real library.
// Each function declares only the leading arguments that it reads, which the C calling conventions allow.
const std::map<std::string, Entry> kEntries = {
    {"cuda*", refuse},
    {"cudaGetError*", static_cast<void*>(nullptr)},
    {"cudaRuntimeGetVersion", static_cast<void*>(nullptr)},
    {"cudaGetLastError", take_error},
    {"cudaPeekAtLastError", peek_error},
    {"cudaDriverGetVersion", give<CUDA_VERSION>},
    {"cudaGetDriverEntryPointByVersion", driver_entry_point},
    {"cudaGetDeviceCount", count_devices},
    {"cudaGetDevice", get_device},
    {"cudaSetDevice", set_device},
    {"cudaGetDeviceProperties*", properties},
    {"cudaDeviceGetAttribute", attribute},
    {"cudaDeviceGetStreamPriorityRange", priority_range},
    {"cudaDeviceSynchronize", succeed},
    {"cudaMalloc", allocate},
    {"cudaFree", release},
    {"cudaHostAlloc", allocate_pinned},
    {"cudaFreeHost", release_pinned},
    {"cudaMemGetInfo", memory_info},
    {"cudaPointerGetAttributes", pointer_attributes},
    {"cudaMemcpy", copy},
    {"cudaMemcpyAsync", copy},
    {"cudaMemset*", fill},
    {"cudaStreamCreate*", new_handle},
    {"cudaStreamDestroy", succeed},
    {"cudaStreamQuery", succeed},
    {"cudaStreamSynchronize", succeed},
    {"cudaStreamWaitEvent", succeed},
    {"cudaStreamGetPriority", give_second<0>},
    {"cudaStreamIsCapturing", give_second<cudaStreamCaptureStatusNone>},
    {"cudaStreamGetCaptureInfo*", give_second<cudaStreamCaptureStatusNone>},
    {"cudaThreadExchangeStreamCaptureMode", succeed},
    {"cudaEvent*", succeed},
    {"cudaEventCreate*", new_handle},
    {"cudaEventElapsedTime*", elapsed_ms},
    {"cudaFuncGetAttributes", function_attributes},
    {"cudaFuncSetAttribute", succeed},
    {"cudaOccupancyMaxActiveBlocksPerMultiprocessor*", give<2>},
    {"cudaLaunchKernel*", launch},
    {"__cudaLaunchKernel", launch},
    {"__cudaGetKernel", new_handle},
    {"__cudaPushCallConfiguration", succeed},
    {"__cudaPopCallConfiguration", succeed},
    {"cublas*", launch},
    {"cublasCreate*", new_handle},
    {"cublasDestroy*", succeed},
    {"cublasSet*", succeed},
    {"cublasGet*", give_second<0>},
    {"cublasLt*", succeed},
    {"cublasLtGetVersion", static_cast<void*>(nullptr)},
    {"cublasLtMatmul", launch},
    {"cublasLtMatmulAlgoGetHeuristic", choose_algorithm},
    {"cublasLtMatmulDescCreate", new_handle},
    {"cublasLtMatmulPreferenceCreate", new_handle},
    {"cublasLtMatrixLayoutCreate", new_handle},
};

void* replacement(std::string name) {
  auto entry = kEntries.find(name);
  for (; entry == kEntries.end() && !name.empty(); name.pop_back()) entry = kEntries.find(name + "*");
  return entry == kEntries.end() ? nullptr : entry->second.function;
}

// Rewrites the slots of one library's global offset table that name a replaced function.
int redirect(dl_phdr_info* library, size_t, void*) {
  std::string path = library->dlpi_name;
  if (path.find("/libtorch") == path.npos && path.find("/libc10") == path.npos) return 0;
  std::map<long, uintptr_t> tags;
  for (auto header = library->dlpi_phdr; header < library->dlpi_phdr + library->dlpi_phnum; ++header) {
    if (header->p_type != PT_DYNAMIC) continue;
    for (auto tag = reinterpret_cast<ElfW(Dyn)*>(library->dlpi_addr + header->p_vaddr); tag->d_tag != DT_NULL; ++tag)
      tags[tag->d_tag] = tag->d_un.d_ptr;
  }
  auto symbols = reinterpret_cast<ElfW(Sym)*>(tags[DT_SYMTAB]);
  auto names = reinterpret_cast<const char*>(tags[DT_STRTAB]);
  uintptr_t page = sysconf(_SC_PAGESIZE);
  for (auto [start, size] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, std::pair{DT_RELA, DT_RELASZ}}) {
    auto first = reinterpret_cast<ElfW(Rela)*>(tags[start]);
    for (auto slot = first; slot < first + tags[size] / sizeof(*first); ++slot) {
      auto& symbol = symbols[ELF64_R_SYM(slot->r_info)];
      const char* name = names + symbol.st_name;
      if (symbol.st_shndx != SHN_UNDEF || (strncmp(name, "cu", 2) && strncmp(name, "__cuda", 6))) continue;
      if (void* function = replacement(name)) {
        uintptr_t address = library->dlpi_addr + slot->r_offset;
        if (mprotect(reinterpret_cast<void*>(address / page * page), page, PROT_READ | PROT_WRITE)) return 1;
        *reinterpret_cast<void**>(address) = function;
      }
    }
  }
  return 0;
}

}  // namespace

extern "C" {

int install() { return dl_iterate_phdr(redirect, nullptr); }
void set_computing(bool value) { computing = value; }
void allow_launches(bool value) { launches_allowed = value; }
long count_launches() { return launches; }
bool count_triton_launch() { return ++launches, computing; }

// All ones is NaN in every floating-point type that kernels compute in, and -1 in an integer.
void poison_allocations() {
  c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([](const auto& event) {
    if (computing && event.action_ == event.ALLOC) memset(reinterpret_cast<void*>(event.addr_), 0xff, event.size_);
  });
}

// The driver calls that PyTorch makes by name: for its context, and for the kernels that it compiles with NVRTC.
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return CUresult(count_devices(count)); }
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* active) { return CUresult(give<1>(active)); }
CUresult cuCtxGetCurrent(CUcontext* context) { return CUresult(new_handle(reinterpret_cast<uintptr_t*>(context))); }
CUresult cuModuleLoadData(CUmodule*, const void*) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  return CUresult(new_handle(reinterpret_cast<uintptr_t*>(function)));
}

CUresult cuLaunchKernel(
    CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream, void**, void**) {
  return CUresult(launch());
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "the CUDA double does not support this call";
  return CUDA_SUCCESS;
}
}
