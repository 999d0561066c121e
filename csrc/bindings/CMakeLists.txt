find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
  OUTPUT_VARIABLE pybind11_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
pybind11_add_module(_core NO_EXTRAS ${sources})
target_link_libraries(_core PRIVATE sennit_runtime)
# Nothing here is hot, and pybind11 compiles much faster unoptimised.
target_compile_options(_core PRIVATE -O0)
set_target_properties(_core PROPERTIES UNITY_BUILD ${SENNIT_UNITY} UNITY_BUILD_BATCH_SIZE 5)
# MPI and the other libraries may come from modules that are not loaded when the package runs.
set_target_properties(_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS _core DESTINATION sennit)
