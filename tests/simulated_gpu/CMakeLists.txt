# The library with its CUDA backend compiled by the host's compiler, for a simulated GPU.
list(TRANSFORM cuda_sources PREPEND ${PROJECT_SOURCE_DIR}/)
add_library(tokenferry_simulated STATIC devices.cpp memory_pool.cpp runtime.cpp threads.cpp ${cuda_sources})
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
group_sources_by_directory(tokenferry_simulated)
target_include_directories(tokenferry_simulated BEFORE PUBLIC .)
target_link_libraries(tokenferry_simulated PUBLIC tokenferry_core)
# A GPU faults on a misaligned access, and so must this.
target_compile_options(tokenferry_simulated PUBLIC
  -O1 -fno-strict-aliasing -Wno-unknown-pragmas -fsanitize=alignment,shift,bounds -fsanitize-undefined-trap-on-error)

# What the real GPU runs too.
list(TRANSFORM gpu_tests PREPEND ${PROJECT_SOURCE_DIR}/tests/)
set(example ${PROJECT_SOURCE_DIR}/examples/device_ring.cu)
set_source_files_properties(${gpu_tests} ${example} PROPERTIES LANGUAGE CXX)
add_test_program(simulated-gpu-tests tokenferry_simulated ${gpu_tests} hardware_test.cpp)
target_compile_definitions(simulated-gpu-tests PRIVATE TOKENFERRY_SIMULATED_GPU)
# Fibers are slow, and the paths differ only below the proxy, where the CPU suite covers them.
add_path_tests(simulated-gpu-tests reordering)
add_executable(simulated-device-ring ${example})
target_link_libraries(simulated-device-ring PRIVATE tokenferry_simulated)
