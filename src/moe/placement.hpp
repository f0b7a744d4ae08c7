// The assignment of experts to ranks.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tokenferry/kernel/detail/portable.hpp"

namespace tokenferry::moe {

// A view of the table from make_placement_table().
struct Placement {
  int32_t experts;
  int32_t ranks;
  const int32_t* table;

  TOKENFERRY_HD int32_t owner(int64_t expert) const { return table[expert]; }
  // In ascending order.
  TOKENFERRY_HD const int32_t* get_experts(int64_t rank) const {
    return table + experts + get_first_index(rank);
  }
  TOKENFERRY_HD int32_t get_expert_count(int64_t rank) const {
    return get_first_index(rank + 1) - get_first_index(rank);
  }
  // The expert's index among its owner's experts.
  TOKENFERRY_HD int32_t get_local_id(int64_t expert) const { return table[int64_t{2} * experts + expert]; }

  // Counts are kept in bins: one per expert for its pairs, then one per rank for its tokens.
  TOKENFERRY_HD int32_t get_bin_count() const { return experts + ranks; }
  TOKENFERRY_HD int64_t get_rank_bin(int64_t rank) const { return experts + rank; }

 private:
  TOKENFERRY_HD int32_t get_first_index(int64_t rank) const { return table[int64_t{3} * experts + rank]; }
};

// Contiguous blocks of experts. The first `experts % ranks` blocks have one extra expert.
class DefaultPlacement {
 public:
  TOKENFERRY_HD DefaultPlacement(int32_t experts, int32_t ranks)
      : block_size_(experts / ranks), large_block_count_(experts % ranks) {}

  TOKENFERRY_HD int32_t get_owner(int32_t expert) const {
    return expert < large_block_count_ * (block_size_ + 1) ? expert / (block_size_ + 1)
                                                           : (expert - large_block_count_) / block_size_;
  }

 private:
  int32_t block_size_;
  int32_t large_block_count_;
};

// Throws std::invalid_argument for bad arguments. An empty `owners` selects DefaultPlacement.
std::vector<int32_t> make_placement_table(int64_t experts, int64_t ranks, std::span<const int64_t> owners);

}  // namespace tokenferry::moe
