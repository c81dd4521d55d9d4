#include "schedule/embedding_rows.h"

namespace flexreduce {
namespace {

constexpr int kFailuresTolerated = 2;
constexpr double kMostRows = 0.6;  // As a share of the table.

}  // namespace

bool EmbeddingRows::may_split(int parameter, const GradientSpec& spec,
                              const RowCosts& costs) const {
  if (spec.rows == 0 || spec.bytes() < costs.least_saving) return false;
  const auto history = histories_.find(parameter);
  return history == histories_.end() || rounds_ >= history->second.next_try;
}

bool EmbeddingRows::has_paid(int table, const CloseMessage& merged, const Rows& rows,
                             const GradientSpec& spec, const RowCosts& costs) const {
  if (!merged.looked_up[table] || merged.leftover[table] || merged.sparse[table]) return false;
  // The slot came first, and even so it had not left when the lookups' gradient arrived.
  if (split_[table] && !merged.only_rows[table]) return false;
  const double share = static_cast<double>(rows.at(table).count()) / static_cast<double>(spec.rows);
  return share <= (merged.sent[table] ? costs.most_rows_beside_dense_part : kMostRows) &&
         (1 - share) * static_cast<double>(spec.bytes()) >= static_cast<double>(costs.least_saving);
}

void EmbeddingRows::learn(const CloseMessage& merged, const Rows& rows,
                          const std::vector<GradientSpec>& specs,
                          const std::optional<RowCosts>& costs) {
  ++rounds_;
  (merged.looked_up | (split_ & merged.accumulated)).for_each([&](int table) {
    History& history = histories_[table];
    if (costs && has_paid(table, merged, rows, specs[table], *costs)) {
      history.failures = 0;
      split_.set(table);
    } else if (!split_[table] || ++history.failures > kFailuresTolerated) {
      split_.reset(table);
      history.next_try = rounds_ + history.pause;
      history.pause *= 4;
    }
  });
}

}  // namespace flexreduce
