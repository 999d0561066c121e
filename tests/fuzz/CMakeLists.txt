# A project of its own, for Clang: it takes only the parsers' sources, with sanitizers and coverage.
cmake_minimum_required(VERSION 3.22)
project(sennit_fuzz LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)
include(${root}/third_party/dependencies.cmake)

add_compile_options(-O1 -g1 -D_GLIBCXX_ASSERTIONS
  -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=fuzzer,address,undefined)

set(patterns core/*.cpp config/*.cpp schedule/*.cpp storage/*.cpp data/token_*.cpp
  checkpoint/manifest.cpp checkpoint/verified_read.cpp)
list(TRANSFORM patterns PREPEND ${root}/csrc/)
file(GLOB sources CONFIGURE_DEPENDS ${patterns})
# Tracing the comparisons of the search for a nearest key would take half of the time.
set_source_files_properties(${root}/csrc/config/scalars.cpp PROPERTIES
  COMPILE_OPTIONS -fno-sanitize-coverage=trace-cmp)
add_library(parsers STATIC ${sources})
target_include_directories(parsers PUBLIC ${root}/csrc ${root}/tests/cpp)
target_link_libraries(parsers PUBLIC fmt::fmt yaml-cpp::yaml-cpp nlohmann_json::nlohmann_json
  xxHash::xxhash)

file(GLOB targets CONFIGURE_DEPENDS *.cpp)
foreach(source ${targets})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE parsers)
endforeach()
