target_link_libraries(test_checkpoint PRIVATE Threads::Threads)
target_compile_definitions(test_checkpoint PRIVATE
  SENNIT_VERSION_1_RUN="${CMAKE_CURRENT_LIST_DIR}/version-1")
