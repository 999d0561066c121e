# Each folder is a library of the sources in it, and of those in the subfolders that ALSO names.
function(sennit_library name)
  cmake_parse_arguments(ARG "" "" "ALSO;USES;LINKS" ${ARGN})
  list(TRANSFORM ARG_ALSO PREPEND ${name}/)
  list(TRANSFORM ARG_ALSO APPEND /*.cpp)
  list(TRANSFORM ARG_USES PREPEND sennit_)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp ${ARG_ALSO})
  add_library(sennit_${name} STATIC ${sources})
  target_include_directories(sennit_${name} PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(sennit_${name} PUBLIC fmt::fmt ${ARG_USES} PRIVATE ${ARG_LINKS})
  set_target_properties(sennit_${name} PROPERTIES UNITY_BUILD ${SENNIT_UNITY})
endfunction()

sennit_library(core)
sennit_library(config USES core LINKS yaml-cpp::yaml-cpp nlohmann_json::nlohmann_json)
sennit_library(graph ALSO ops USES core)
sennit_library(schedule USES core)
sennit_library(program ALSO passes verifier USES config graph schedule)
sennit_library(planner USES program)
sennit_library(device ALSO cpu cpu/kernels USES core
  LINKS hwy::hwy OpenMP::OpenMP_CXX Threads::Threads)
sennit_library(comm ALSO mpi USES device LINKS MPI::MPI_CXX)
sennit_library(storage USES core
  LINKS nlohmann_json::nlohmann_json xxHash::xxhash liburing::uring Threads::Threads)
sennit_library(data USES storage)
sennit_library(checkpoint USES storage comm LINKS nlohmann_json::nlohmann_json Threads::Threads)
sennit_library(runtime ALSO backend execution saving supervision reporting islands training
  USES planner data checkpoint
  LINKS nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

add_subdirectory(device/cpu)
if(CUDALibraries_FOUND)
  add_subdirectory(device/cuda)
else()
  add_custom_target(sennit_cuda)
endif()
if(SENNIT_PYTHON)
  add_subdirectory(bindings)
endif()
