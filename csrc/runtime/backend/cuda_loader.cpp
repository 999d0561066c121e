#include "runtime/backend/cuda_loader.h"

#include <dlfcn.h>
#include <glob.h>
#include <unistd.h>

#include <cstdlib>

#include "core/error.h"

namespace sennit::cuda {
namespace {

constexpr int kLoadFlags = RTLD_NOW | RTLD_LOCAL;

bool has_device_file(const std::string& root) {
  glob_t found{};
  const bool any = glob((root + "/dev/nvidia[0-9]*").c_str(), 0, nullptr, &found) == 0;
  globfree(&found);
  return any;
}

std::string plugin_path() {
  Dl_info library{};
  expect(dladdr(reinterpret_cast<void*>(&plugin_path), &library) != 0, "this code lies in a file");
  const std::string path = library.dli_fname;
  return path.substr(0, path.rfind('/') + 1) + "libsennit_cuda.so";
}

}  // namespace

std::string why_no_gpu(const std::string& root) {
  constexpr int kStubLibrary = 34, kNoDevice = 100;  // the driver's error codes
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (*visible == '\0' || *visible == '-')) {
    return "CUDA_VISIBLE_DEVICES hides every GPU";
  }
  // The driver knows which GPUs a scheduler or a container has granted. The plug-in is slow to
  // load.
  void* driver = dlopen("libcuda.so.1", kLoadFlags);
  void* start = driver == nullptr ? nullptr : dlsym(driver, "cuInit");
  const int status =
      start == nullptr ? kStubLibrary : reinterpret_cast<int (*)(unsigned)>(start)(0);
  if (status == kNoDevice) return "the NVIDIA driver shows this process no GPU";
  if (status == 0 || has_device_file(root)) return {};
  return status == kStubLibrary ? "no NVIDIA driver is installed"
                                : "this machine has no NVIDIA GPU";
}

const Plugin& load_plugin() {
  const std::string path = plugin_path();
  if (access(path.c_str(), F_OK) != 0) {
    refuse(
        "Sennit was built without its CUDA plug-in ({}); build it again where nvcc, cuDNN and "
        "NCCL are found, with CUDA_HOME set if need be",
        path);
  }
  void* library = dlopen(path.c_str(), kLoadFlags);
  if (library == nullptr) {
    refuse("the CUDA plug-in did not load ({}); put CUDA's libraries in LD_LIBRARY_PATH",
           dlerror());
  }
  void* entry = dlsym(library, "sennit_cuda_plugin_4");
  if (entry == nullptr) refuse("{} is of another version of Sennit; build it again", path);
  return *reinterpret_cast<decltype(&sennit_cuda_plugin_4)>(entry)();
}

}  // namespace sennit::cuda
