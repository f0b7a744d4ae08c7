find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR "tokenferry needs Python's headers: on Debian or Ubuntu, `apt-get install python3-dev`")
endif()
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS arrays.cpp atomics.cpp bench.cpp errors.cpp exchange.cpp
  group.cpp heap.cpp heap_owner.cpp local_calls.cpp lockstep.cpp module.cpp options.cpp results.cpp support.cpp
  torch_allocator.cpp)
group_sources_by_directory(_core)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
# Some bindings include internal headers from src/.
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_core PRIVATE tokenferry bench_routing)
# Another extension may hold its own copy of a library that is linked in here.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
# Type checkers look for the stub of an editable install beside its sources.
set(stub ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi)
if(SKBUILD_STATE STREQUAL "editable")
  set(stub ${PROJECT_SOURCE_DIR}/python/tokenferry/_core.pyi)
endif()
nanobind_add_stub(core_stub MODULE _core OUTPUT ${stub} PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)

install(TARGETS _core DESTINATION tokenferry)
install(FILES ${stub} DESTINATION tokenferry)
