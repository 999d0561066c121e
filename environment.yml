# The compilers and libraries that Sennit needs on the CPU, with no root. pip brings the rest:
#
#   conda env create -f environment.yml && conda activate sennit && pip install .
name: sennit
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Building
  - c-compiler
  - cxx-compiler
  - cmake
  - ninja
  - python >=3.11,<3.15  # cuDNN's frontend has no later wheel
  - pip
  # Libraries
  - openmpi >=5
  - onednn >=3
  - eigen
  - libhwy
  - fmt
  - yaml-cpp
  - nlohmann_json
  - xxhash
  - liburing
