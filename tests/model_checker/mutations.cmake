# Mutation tests of the model checker. The mutations are applied to copies of the library's headers, and the one
# source that instantiates the protocol is recompiled with those. Its object replaces the library's own.
set(mutated_directory ${CMAKE_CURRENT_BINARY_DIR}/mutated)
add_executable(model-checker-mutated ${PROJECT_SOURCE_DIR}/src/backend/cpu/cpu_backend.cpp)
target_include_directories(model-checker-mutated BEFORE PRIVATE ${mutated_directory})
target_compile_options(model-checker-mutated PRIVATE
  -O0 -Wno-misleading-indentation -include ${CMAKE_CURRENT_SOURCE_DIR}/mutations.hpp)
target_link_libraries(model-checker-mutated PRIVATE model_checker)
set_target_properties(model-checker-mutated PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

# Replaces `old` by `new` in `header`. In `new`, @ENABLED@ is whether this mutation is selected and @OLD@ is `old`.
# With the mutation, `scenario` must report `expected_violation`. Without it, it must pass in the same build.
function(add_mutation mutation scenario expected_violation header old new)
  get_property(text DIRECTORY PROPERTY mutated_text:${header})
  if("${text}" STREQUAL "")
    file(READ ${PROJECT_SOURCE_DIR}/${header} text)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${header})
    set_property(DIRECTORY APPEND PROPERTY mutated_headers ${header})
  endif()
  string(FIND "${text}" "${old}" first)
  string(FIND "${text}" "${old}" last REVERSE)
  if(first EQUAL -1 OR NOT first EQUAL last)
    message(FATAL_ERROR "Mutation ${mutation} requires ${header} to contain this exactly once: ${old}")
  endif()
  string(REPLACE @ENABLED@ "is_mutation_enabled(\"${mutation}\")" new "${new}")
  string(REPLACE @OLD@ "${old}" new "${new}")
  string(REPLACE "${old}" "${new}" text "${text}")
  set_property(DIRECTORY PROPERTY mutated_text:${header} "${text}")

  add_test(NAME model_checker/mutation/${mutation} COMMAND model-checker-mutated ${scenario})
  set_tests_properties(model_checker/mutation/${mutation} PROPERTIES TIMEOUT 300 ENVIRONMENT MUTATION=${mutation}
    PASS_REGULAR_EXPRESSION "Found in ${scenario}: ${expected_violation}")
  set_property(DIRECTORY APPEND PROPERTY mutation_scenarios ${scenario})
endfunction()

add_mutation(equality-wait healthy/2/staged "deadlock" include/tokenferry/kernel/detail/wait.hpp
  "Peers::has_reached(*peers.get_received(signals[peer], peer), epoch)"
  "(@ENABLED@ ? peers.get_received(signals[peer], peer)->epoch == epoch : @OLD@)")
add_mutation(skipped-signal healthy/3/direct "deadlock" src/moe/round.hpp
  "is_selected(peer) && !peers.masked(peer)" "@OLD@ && !(@ENABLED@ && epoch == 6 && rank == 0 && peer == 2)")
add_mutation(one-bank-of-receive-buffers healthy/2/staged "wrong result" src/moe/mailbox_view.hpp
  "is_send_phase ? find_free_bank(epoch)" "@ENABLED@ ? 0 : @OLD@")
add_mutation(one-bank-of-mailboxes healthy/2/staged "wrong error" src/moe/mailbox_view.hpp
  "int64_t{mailbox_bank_}" "(@ENABLED@ ? 0 : @OLD@)")
add_mutation(three-banks healthy/2/staggered-invariant "wrong error" src/moe/mailbox_view.hpp
  "epoch % context.params.get_bank_count()" "@ENABLED@ ? epoch % 3 : @OLD@")
add_mutation(no-wait-after-aborts healthy/2/aborts "wrong error" src/moe/round.hpp
  "get_counters().received_epoch + max_in_flight >= epoch" "@ENABLED@ || @OLD@")
add_mutation(signal-before-reading healthy/2/direct "wrong result" src/moe/ops/combine.hpp
  "if (any_needs_fallback) send_rows(round, needs_fallback);"
  "@OLD@ if (@ENABLED@) round.signal(round.context.completion_signals, [](int32_t) { return true; });")
add_mutation(signal-before-storing healthy/2/direct "wrong result" src/moe/ops/token_sender.hpp
  "if (local_transfer_mode == TransferMode::direct) store_direct_rows(round);"
  "if (@ENABLED@) round.signal(round.context.completion_signals, expects_rows); @OLD@")
add_mutation(store-to-last-output healthy/2/backward-direct "retained array modified" src/moe/ops/redispatch.hpp
  "const Header& header = round.get_header(owner);" "if (@ENABLED@ && owner != round.rank) return; @OLD@")
add_mutation(unchecked-direct-read stall/2/direct "wrong result" src/moe/ops/combine.hpp
  "round.is_async() || check_direct_reads(round)" "@ENABLED@ || @OLD@")
add_mutation(slots-shared-with-masked-rank stall/3/masked-invariant "wrong result" src/moe/mailbox_view.hpp
  "context_.params.masking ? get_sender_slot(sender) : 0" "!@ENABLED@ && @OLD@")
add_mutation(stale-incomplete-flags crash/2/masked "wrong result" src/moe/ops/combine.hpp
  "mark_incomplete_tokens(round, route);" "if (!@ENABLED@) @OLD@")

get_property(headers DIRECTORY PROPERTY mutated_headers)
foreach(header IN LISTS headers)
  get_property(text DIRECTORY PROPERTY mutated_text:${header})
  string(REGEX REPLACE "^(include|src)/" "" name ${header})
  file(GENERATE OUTPUT ${mutated_directory}/${name} CONTENT "${text}")
endforeach()

get_property(scenarios DIRECTORY PROPERTY mutation_scenarios)
add_test(NAME model_checker/mutation/none COMMAND model-checker-mutated ${scenarios})
set_tests_properties(model_checker/mutation/none PROPERTIES TIMEOUT 300)
