// One round's gradients, on their way from `.grad` into the buckets and back.
#pragma once

#include "gradients/bucket_storages.h"
#include "gradients/lookups.h"
#include "gradients/scaled_means.h"
#include "gradients/streams.h"
#include "gradients/update_watch.h"
#include "host/connection.h"
#include "schedule/round.h"
#include "transport/transport.h"

namespace flexreduce {

class TensorMover final : public GradientMover {
 public:
  struct Context {
    Registry& registry;
    const Schedule& schedule;
    BucketStorages& buckets;
    ScaledMeans& scaled_means;
    Group& group;
    // A copy of a wrapper connects in its first round, and that may replace the transport.
    const std::unique_ptr<Transport>& transport;
    Connection& connection;
    bool keeps_gradients_apart;  // `.grad` never points into a bucket.
  };

  TensorMover(Context context, RoundKind kind, std::vector<c10::Stream> caller_streams);

  // As a round opens, for all gradients that `ScaledMeans` has to multiply.
  void undo_earlier_division();
  // This rank will not ask for the gradients to travel that are an earlier round's means, and are
  // unchanged. It still sends them if another rank asks.
  void leave_out_means();

  // These bracket autograd's accumulation into a parameter.
  void before_accumulating(Parameter& parameter, bool has_user_hook);
  void after_accumulating(Parameter& parameter);

  // For a split table, whose gradient comes in parts and not through its accumulator.
  void note_lookup(int table, const at::Tensor& indices) { lookups_[table].add(indices); }
  static bool can_add(Parameter& table, const at::Tensor& gradient);
  // The gradient may be narrow, and `divisor` is then as for `add_narrow`.
  void add_to_table(Parameter& table, const at::Tensor& gradient, TablePart part,
                    std::optional<double> divisor);

  // For a gradient that autograd has yet to cast to the parameter's wider type (see casts.h).
  // `add_narrow` does that in place of an accumulation, and needs no tensor in between. If it is
  // given a divisor, the gradient is final, and goes into its slot as it is to be sent.
  static bool can_add_narrow(Parameter& parameter, const at::Tensor& gradient);
  static void add_to_grad(Parameter& parameter, const at::Tensor& gradient);
  void add_narrow(Parameter& parameter, const at::Tensor& gradient, std::optional<double> divisor);

  // A mover also serves a backward under `no_sync`, which has no round. These put a first gradient
  // into its slot, undivided. Later ones are then added there, and no second copy exists.
  void move_to_slot(Parameter& parameter);
  void add_narrow_in_slot(Parameter& parameter, const at::Tensor& gradient);
  // Makes the current streams follow all that has been written to the buckets.
  void finish_writing();

  // Ends a round that raised on every rank: what was not repaired stays in the local gradient.
  void keep_leftovers();
  // Ends a round whose buckets may never arrive: gradients that are in flight become None.
  void drop_sent();

  int64_t sparse_bytes() const { return sparse_bytes_; }

  Bits with_gradient() override;
  Bits removed() override;
  void pack_early(int bucket) override;
  void pack_divided(int bucket, const Bits& sure_to_travel, double divisor) override;
  void launch(int bucket, const Plan& plan, double divisor) override;
  std::optional<std::string> fill_close_message(CloseMessage& message) override;
  void do_own_share() override { transport_->do_own_share(); }
  void publish(const Bits& slots) override;
  std::vector<GradientSpec> agree_on_new_parameters() override;
  Bits rows_looked_up(int table) override;
  void sum_rows(const Rows& rows, double divisor) override;
  void repair(const Bits& dense, const Bits& sparse, double divisor, Batching batching) override;

 private:
  struct Entry {
    static const void* storage_of(const at::Tensor& tensor) {
      return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
    }
    bool has_changed() const {
      return (sent_version && whole_sent._version() != *sent_version) ||
             storage_of(sent) != sent_storage;
    }

    at::Tensor sent;        // The `.grad` that was launched, or packed for its launch.
    at::Tensor whole_sent;  // The DTensor of which that is the shard, or else the same tensor.
    std::shared_ptr<BucketStorage> packed_in;  // Between such a pack and the launch.
    // Unknown for a part of the user's flat buffer, since all its parts share one version counter.
    std::optional<int64_t> sent_version;
    const void* sent_storage = nullptr;
    bool is_sent_fresh = false;  // `Parameter::is_fresh` at the launch.
    bool is_aside = false;  // `.grad` was cleared, so that a late gradient does not touch `sent`.
    bool is_accumulating = false;
    bool lives_in_slot = false;
    bool is_published = false;
    at::Tensor rest;  // What `.grad` holds beyond `sent`, as of the close.
    UpdateWatch update_watch;
  };
  struct Packing {
    BucketStorage& buffer;
    c10::ScalarType from;
    std::vector<Span> spans;
    std::vector<at::Tensor> copies;  // Of the gradients that a kernel could not read as they were.
  };

  const Layout& layout() const { return schedule_.layout(); }
  void prepare_grad_for_addition(Parameter& parameter);
  bool has_only_rows(Parameter& parameter) const;
  at::Tensor sendable(Parameter& parameter) const;
  bool can_live_in_slot(const Parameter& parameter, const at::Tensor& gradient) const;
  Packing prepare(int bucket, const std::vector<Write>& writes);
  Packing prepare_on_current_stream(int bucket, const std::vector<Write>& writes);
  void move_to_slots(int bucket, const std::vector<int>& indices);
  bool can_begin_in_slot(Parameter& parameter) const;
  BucketStorage& cast_into_slot(Parameter& parameter, const at::Tensor& gradient, double scale);
  void bring_over_packed(const std::vector<Write>& writes, BucketStorage& buffer);
  void note_sent(BucketStorage& buffer, int index);
  void move_into_slot(BucketStorage& buffer, const Write& write);
  void finish_sending();
  void protect_written_buckets();
  void add_slots_of_other_replicas(Bits& sent);
  void publish_bucket(int bucket, const Bits& sent);
  void sum_rows_of_one_kind(const Rows& rows, double scale);
  void publish_zeros(Parameter& table);
  void repair_dense(const std::vector<int>& indices, double scale);
  void check_can_receive(const Parameter& parameter) const;

  Registry& registry_;
  const Schedule& schedule_;
  BucketStorages& buckets_;
  ScaledMeans& scaled_means_;
  const std::unique_ptr<Transport>& transport_;
  Group& group_;
  Connection& connection_;
  const bool keeps_gradients_apart_;
  const bool has_joined_;  // This rank contributes zeros and receives nothing.
  Streams streams_;
  std::vector<Entry> entries_;       // By index.
  std::vector<at::Tensor> written_;  // The buckets on accelerators that this round has packed.
  std::map<int, c10::Event> pack_events_;  // By bucket, from `pack_divided` until the launch.
  Bits left_out_means_;
  std::map<int, Lookups> lookups_;      // By index.
  bool has_written_gradients_ = false;  // On a stream that autograd does not know to follow.
  int64_t sparse_bytes_ = 0;
};

}  // namespace flexreduce
