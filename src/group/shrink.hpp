// Shrinking a group: the surviving ranks agree on its membership and create it, using only the status table.
#pragma once

#include "group/group_impl.hpp"

namespace tokenferry::internal {

// Implements Group::shrink.
std::shared_ptr<GroupImpl> shrink_group(GroupImpl& group_impl, std::span<const int64_t> without,
                                        bool require_majority);

}  // namespace tokenferry::internal
