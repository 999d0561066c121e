target_compile_definitions(test_program PRIVATE SENNIT_CONFIGS="${PROJECT_SOURCE_DIR}/configs")
target_compile_definitions(test_program PRIVATE SENNIT_DIGESTS="${CMAKE_CURRENT_LIST_DIR}/digests")
# It hashes every instruction of thousands of programs.
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/digests.cpp PROPERTIES COMPILE_OPTIONS -O2)
