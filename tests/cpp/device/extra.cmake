target_link_libraries(test_device PRIVATE hwy::hwy OpenMP::OpenMP_CXX)

# Without bf16 instructions, bf16 products take another path.
add_test(NAME device_without_bf16 COMMAND test_device "[products]")
set_tests_properties(device_without_bf16 PROPERTIES ENVIRONMENT ONEDNN_MAX_CPU_ISA=AVX2)
