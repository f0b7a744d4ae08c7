# Also builds by itself, against an installed tokenferry.
cmake_minimum_required(VERSION 4.4)
project(tokenferry_examples LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(tokenferry REQUIRED)
endif()

add_executable(round_trip round_trip.cpp)
target_link_libraries(round_trip PRIVATE tokenferry::tokenferry)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)
if(MPI_FOUND)
  add_executable(mpi_ring mpi_ring.cpp)
  target_link_libraries(mpi_ring PRIVATE tokenferry::tokenferry MPI::MPI_CXX)
endif()

if(tokenferry_WITH_CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
    set(CMAKE_CUDA_ARCHITECTURES 80)
  endif()
  enable_language(CUDA)
  add_executable(device_ring device_ring.cu)
  target_link_libraries(device_ring PRIVATE tokenferry::tokenferry)
endif()
