cmake_minimum_required(VERSION 3.22)
project(sennit LANGUAGES C CXX)

option(SENNIT_PYTHON "Build the Python extension" ON)
option(SENNIT_TESTS "Build the C++ tests" OFF)
option(SENNIT_WERROR "Treat warnings as errors" OFF)
set(SENNIT_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-Wno-sign-compare>"
  $<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${SENNIT_WERROR}>>:-Werror>)
if(SENNIT_SANITIZE)
  add_compile_options(-fsanitize=${SENNIT_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${SENNIT_SANITIZE})
endif()

include(third_party/dependencies.cmake)
add_subdirectory(csrc)
if(SENNIT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
