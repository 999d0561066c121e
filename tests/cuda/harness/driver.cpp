// libcuda.so.1, as far as the plug-in's loader asks it whether there is a GPU.
#include <cuda.h>

#include <cstdlib>
#include <string_view>

[[gnu::visibility("default")]] CUresult cuInit(unsigned) {
  const char* gpus = std::getenv("HARNESS_GPUS");
  return gpus != nullptr && std::string_view(gpus) == "0" ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}
