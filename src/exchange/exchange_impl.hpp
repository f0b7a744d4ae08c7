// The host-side state of one rank of an exchange. A prepare_* method validates the arguments of a call and
// allocates its results; RoundScheduler then runs the call.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "exchange/config.hpp"
#include "exchange/pending_call.hpp"
#include "tracing/statistics_writer.hpp"

namespace tokenferry::internal {

class ExchangeImpl {
 public:
  ExchangeImpl(const Group& group, const ExchangeOptions& options, bool lockstep = false);

  Backend& backend() const { return *backend_; }
  Device device() const { return config_.device; }
  const std::vector<int32_t>& local_experts() const { return local_experts_; }
  std::vector<int64_t> get_placement() const { return {config_.owners().begin(), config_.owners().end()}; }
  // Null unless TOKENFERRY_STATS is set.
  StatisticsWriter* get_statistics_writer() const { return statistics_writer_.get(); }

  Prepared<Batch> prepare_dispatch(const Payload& x, const View& ids, const std::optional<View>& weights,
                                   const DispatchOptions& options, bool is_async = false);
  Prepared<Batch> prepare_redispatch(const Payload& x, const Batch& batch, const RedispatchOptions& options,
                                     bool is_async = false);
  Prepared<Array> prepare_combine(const View& y, const Batch& batch, const CombineOptions& options,
                                  bool is_async = false);
  Prepared<Gradients> prepare_combine_backward(const View& gradient, const std::optional<View>& y,
                                               const Batch& batch, Stream stream, bool is_async = false);
  Prepared<Gradients> prepare_dispatch_backward(const std::optional<View>& rows,
                                                const std::optional<View>& weights, const Batch& batch,
                                                const CombineOptions& options, bool is_async = false);
  Prepared<Notification> prepare_notify(const Layout& layout, Stream stream);

  // Fills in the parts of the result that depend on the moe::Report, once the round has reached report_phase.
  void complete_from_report(Prepared<Batch>& prepared, Stream stream);
  template <class Result>
  static void complete_from_report(Prepared<Result>&, Stream) {}
  void complete_from_report(Prepared<Notification>& prepared, Stream);

  // Releases the pool reservation of a call that did not run, or whose round failed with no peer still
  // writing.
  void cancel_reservation(const RankCall& rank_call) const;
  // Records that `stream` uses a result that was allocated at `site`.
  void record_use(const Batch& batch, AllocationSite site, Stream stream) const;
  void record_use(const Array& array, AllocationSite site, Stream stream) const;
  void record_use(const Gradients& gradients, AllocationSite site, Stream stream) const;
  AllocationSite get_allocation_site(Stream stream) const { return memory_.get_allocation_site(stream); }

  Array empty_like(const Batch& batch, Stream stream) const;
  RouteTables export_route(const Batch& batch) const;
  Batch import_route(const RouteTables& tables, Stream stream) const;

 private:
  const DispatchHandle& get_handle(const Batch& batch) const;
  void record_use(const DispatchHandle& handle, Stream stream) const;
  int64_t get_valid_row_count(const DispatchHandle& handle) const;
  void check_token_count(int64_t tokens) const;
  void check_reachable(std::string_view name, const View& array) const;
  moe::TokenSender make_sender(const Payload& x, const moe::PayloadFormat& payload_format,
                               const moe::Route& route, bool is_async) const;
  bool prefers_staging(int64_t bytes) const;
  bool should_read_in_place(const View& y, const Batch& batch) const;
  void add_biases_and_weights(moe::Combine& call, const CombineOptions& options, bool is_async) const;
  Array validate_out(const Array& out, const moe::Combine& call, int64_t y_bytes) const;
  moe::RowLayout validate_row_layout(const DispatchOptions& options) const;
  void prepare_column_major_scales(moe::Dispatch& call, Batch& batch, const DispatchOptions& options) const;
  std::shared_ptr<DispatchHandle> make_handle(Batch& batch, Array send_tables, int64_t token_count,
                                              moe::RowLayout row_layout, Stream stream) const;
  void clear_unused_rows(const Batch& batch, Stream stream) const;
  moe::BatchCounts allocate_counts(Batch& batch, bool expand, Stream stream) const;
  moe::RecvMetadata allocate_metadata(Batch& batch, DispatchHandle& handle, int64_t recv_token_count,
                                      Stream stream) const;

  Group group_;
  ExchangeConfig config_;
  std::unique_ptr<Backend> backend_;
  const moe::Context& context_;
  uint64_t id_;  // unique in the process
  ResultMemory memory_;
  std::vector<int32_t> local_experts_;
  std::unique_ptr<StatisticsWriter> statistics_writer_;
};

}  // namespace tokenferry::internal
