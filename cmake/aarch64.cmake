# Cross-builds for AArch64, and runs the tests under qemu-user. `make test-aarch64` fetches the compiler.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
cmake_path(SET cross NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../build/aarch64-gcc)
set(CMAKE_CXX_COMPILER ${cross}/bin/aarch64-conda-linux-gnu-g++)
set(CMAKE_EXE_LINKER_FLAGS_INIT "-static-libstdc++ -static-libgcc")
set(tokenferry_OLDEST_GCC 15)  # the newest available as a cross-compiler
# The oldest core, so that an instruction beyond the base architecture fails. qemu keeps a record for every page that
# was ever mapped, so the address space is small, and a limit on the size of files shrinks the pools to fit it.
set(CMAKE_CROSSCOMPILING_EMULATOR
  prlimit --fsize=17179869184 qemu-aarch64 -cpu cortex-a53 -R 64G -L ${cross}/aarch64-conda-linux-gnu/sysroot)
set(CMAKE_LIBRARY_ARCHITECTURE aarch64-linux-gnu)  # where Debian has its libraries
set(CMAKE_FIND_ROOT_PATH_MODE_PACKAGE ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
