# Kernels fuse a multiply and an add only where they say so, which keeps bits equal between kernels
# that repeat each other's arithmetic.
target_compile_options(sennit_device PRIVATE -ffp-contract=off)

# Each SIMD target compiles every kernel once more, by including its file again. These are AVX-512,
# AVX2, Neon and a baseline.
set_target_properties(sennit_device PROPERTIES UNITY_BUILD OFF)
target_compile_definitions(sennit_device PRIVATE
  "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_NEON|HWY_EMU128|HWY_SCALAR))")

if(oneDNN_FOUND)
  target_sources(sennit_device PRIVATE blas/onednn.cpp)
  target_link_libraries(sennit_device PRIVATE oneDNN::dnnl)
else()
  target_sources(sennit_device PRIVATE blas/eigen.cpp)
  target_link_libraries(sennit_device PRIVATE Eigen3::Eigen)
  function(add_eigen_matmul name)
    add_library(sennit_eigen_${name} OBJECT blas/eigen_matmul.cpp)
    target_compile_definitions(sennit_eigen_${name} PRIVATE
      SENNIT_MULTIPLY=multiply_${name} Eigen=Eigen_${name})
    target_compile_options(sennit_eigen_${name} PRIVATE ${ARGN})
    target_link_libraries(sennit_eigen_${name} PRIVATE sennit_core Eigen3::Eigen OpenMP::OpenMP_CXX)
    target_sources(sennit_device PRIVATE $<TARGET_OBJECTS:sennit_eigen_${name}>)
  endfunction()
  add_eigen_matmul(baseline)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    add_eigen_matmul(avx2 -mavx2 -mfma)
  endif()
endif()
