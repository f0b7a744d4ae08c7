# The library's own objects under a scheduler; see simulator.hpp and stubs.cpp.
set(wake_sleepers _ZN10tokenferry13wake_sleepersERj)
set(make_cpu_backend _ZN10tokenferry8internal16make_cpu_backendERNS0_9GroupImplERKNS0_14ExchangeConfigE)
set(cgroup_monitor _ZN10tokenferry8internal13CgroupMonitor6sharedEv)
add_library(model_checker OBJECT
  actor.cpp fiber.cpp main.cpp memory_snapshot.cpp reference.cpp scenarios.cpp search.cpp stubs.cpp simulator.cpp)
group_sources_by_directory(model_checker)
target_include_directories(model_checker PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(model_checker PRIVATE
  WAKE_SLEEPERS="${wake_sleepers}" MAKE_CPU_BACKEND="${make_cpu_backend}" CGROUP_MONITOR="${cgroup_monitor}")
target_compile_options(model_checker PRIVATE -O1)  # for the time it takes to compile
target_link_libraries(model_checker PUBLIC tokenferry)
target_link_options(model_checker PUBLIC LINKER:--wrap=${wake_sleepers},--wrap=${make_cpu_backend},--wrap=${cgroup_monitor})

add_executable(model-checker)
target_link_libraries(model-checker PRIVATE model_checker)
foreach(group healthy crash stall cascading_timeout random)
  add_test(NAME model_checker/${group} COMMAND model-checker ${group})
  set_tests_properties(model_checker/${group} PROPERTIES TIMEOUT 300)
endforeach()

include(mutations.cmake)
