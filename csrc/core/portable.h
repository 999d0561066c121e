#pragma once

/// Marks arithmetic that every back end shares, so that they agree to the bit.
#ifdef __CUDACC__
#define SENNIT_PORTABLE __host__ __device__ inline
#else
#define SENNIT_PORTABLE inline
#endif
