# Kernels fuse a multiply and an add only where they say so, which keeps bits equal between kernels
# that repeat each other's arithmetic.
target_compile_options(sennit_device PRIVATE -ffp-contract=off)

# Each SIMD target compiles every kernel once more. These are AVX-512, AVX2, Neon and a baseline.
target_compile_definitions(sennit_device PRIVATE
  "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_NEON|HWY_EMU128|HWY_SCALAR))")

if(oneDNN_FOUND)
  target_sources(sennit_device PRIVATE blas/onednn.cpp)
  target_link_libraries(sennit_device PRIVATE oneDNN::dnnl)
else()
  target_sources(sennit_device PRIVATE blas/eigen.cpp)
  target_link_libraries(sennit_device PRIVATE Eigen3::Eigen)
endif()
