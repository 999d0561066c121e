find_package(Catch2 REQUIRED)

add_library(test_main STATIC main.cpp)
target_include_directories(test_main PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_main PUBLIC sennit_core Catch2::Catch2 Eigen3::Eigen)
target_compile_definitions(test_main PUBLIC SENNIT_CATCH2_VERSION=${Catch2_VERSION_MAJOR})
# Catch2's macros are slow to optimise; the code under test is optimised in its own library.
target_compile_options(test_main PUBLIC -O0)
if(SENNIT_SANITIZE STREQUAL thread AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  # The sanitizer's `new` displaces those with which tests count allocations. Any filter brings
  # back the hidden cases, which need several ranks.
  target_link_options(test_main PUBLIC LINKER:--allow-multiple-definition)
  set(runtime_cases "~[allocations]~[.]")
endif()

include(mpi_tests.cmake)

# One program for each folder, which tests the library of the same name.
foreach(name core config graph schedule program planner device comm storage data checkpoint runtime)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp)
  if(sources)
    add_executable(test_${name} ${sources})
    target_link_libraries(test_${name} PRIVATE test_main sennit_${name})
    add_test(NAME ${name} COMMAND test_${name} ${${name}_cases})
    include(${name}/extra.cmake OPTIONAL)
  endif()
endforeach()

add_executable(new_op ${PROJECT_SOURCE_DIR}/examples/new_op.cpp)
target_link_libraries(new_op PRIVATE sennit_graph sennit_device)
add_test(NAME new_op COMMAND new_op)
