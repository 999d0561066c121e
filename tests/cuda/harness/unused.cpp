// What cuDNN's frontend refers to for its other features, and must never call for us. No header
// declares these here, so their parameters do not matter.
#include <cstdio>
#include <cstdlib>

#define UNUSED(name)                                            \
  extern "C" void name() {                                      \
    std::fputs("harness: " #name " has no stand-in\n", stderr); \
    std::_Exit(70);                                             \
  }

UNUSED(cudaDeviceSynchronize)
UNUSED(cudaEventCreate)
UNUSED(cudaEventElapsedTime_v2)
UNUSED(cudaEventSynchronize)
UNUSED(cudaGetLastError)
UNUSED(cudaKernelSetAttributeForDevice)
UNUSED(cudaLaunchKernel)
UNUSED(cudaLibraryGetKernel)
UNUSED(cudaLibraryLoadData)
UNUSED(cudaLibraryUnload)
UNUSED(cudnnCreateFilterDescriptor)
UNUSED(cudnnDestroyFilterDescriptor)
UNUSED(cudnnReorderFilterAndBias)
UNUSED(cudnnSetFilterNdDescriptor)
UNUSED(nvrtcCompileProgram)
UNUSED(nvrtcCreateProgram)
UNUSED(nvrtcDestroyProgram)
UNUSED(nvrtcGetCUBIN)
UNUSED(nvrtcGetCUBINSize)
UNUSED(nvrtcGetPTX)
UNUSED(nvrtcGetPTXSize)
UNUSED(nvrtcGetProgramLog)
UNUSED(nvrtcGetProgramLogSize)
