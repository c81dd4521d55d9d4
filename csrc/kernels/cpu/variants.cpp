// Needs -ffp-contract=off: a fused multiply-add rounds differently from a multiply and an add.
#include "kernels/cpu/variants.h"

#include <cstring>
#include <vector>

#include "kernels/cpu/lanes.h"

namespace flexreduce {
namespace {

template <class Lanes, class From, class To>
void scale_run(const From* source, To* target, int64_t count, Math<From, To> scale) {
  int64_t at = 0;
  // Casts to or from double are rare, and left to the scalar loop.
  if constexpr (std::is_same_v<Math<From>, Math<To>>) {
    for (; at + kWidth<Lanes, To> <= count; at += kWidth<Lanes, To>) {
      VectorOf<Lanes, To> vector;
      Lanes::load(source + at, vector);
      vector *= scale;
      Lanes::store(vector, target + at);
    }
  }
  for (; at < count; ++at) target[at] = scaled<To>(source[at], scale);
}

// Sums groups of `Vectors` vectors from `at` on, and returns where it stopped. A group is read
// from every term before it is written anywhere, so a target may be a term.
template <class Lanes, int Vectors, class T>
int64_t sum_groups(int64_t at, int64_t count, c10::ArrayRef<Term> terms,
                   c10::ArrayRef<void*> targets) {
  constexpr int64_t width = kWidth<Lanes, T>;
  for (; at + Vectors * width <= count; at += Vectors * width) {
    VectorOf<Lanes, T> sums[Vectors];
    for (int v = 0; v < Vectors; ++v) {
      Lanes::load(static_cast<const T*>(terms[0].values) + at + v * width, sums[v]);
      sums[v] *= static_cast<Math<T>>(terms[0].weight);
    }
    for (size_t t = 1; t < terms.size(); ++t) {
      for (int v = 0; v < Vectors; ++v) {
        VectorOf<Lanes, T> vector;
        Lanes::load(static_cast<const T*>(terms[t].values) + at + v * width, vector);
        sums[v] += vector * static_cast<Math<T>>(terms[t].weight);
      }
    }
    for (void* target : targets) {
      for (int v = 0; v < Vectors; ++v) {
        Lanes::store(sums[v], static_cast<T*>(target) + at + v * width);
      }
    }
  }
  return at;
}

template <class Lanes, class T>
void sum_run(int64_t count, c10::ArrayRef<Term> terms, c10::ArrayRef<void*> targets) {
  int64_t at = sum_groups<Lanes, 4, T>(0, count, terms, targets);
  at = sum_groups<Lanes, 1, T>(at, count, terms, targets);
  for (; at < count; ++at) {
    const auto share = [at](const Term& term) {
      return scaled<Math<T>>(static_cast<const T*>(term.values)[at],
                             static_cast<Math<T>>(term.weight));
    };
    Math<T> sum = share(terms[0]);
    for (size_t t = 1; t < terms.size(); ++t) sum += share(terms[t]);
    for (void* target : targets) static_cast<T*>(target)[at] = static_cast<T>(sum);
  }
}

template <class Lanes>
void pack_with(c10::ScalarType from, c10::ScalarType to, double scale, c10::ArrayRef<Span> spans) {
  visit_element_types(from, to, [&](auto source_type, auto target_type) {
    using From = decltype(source_type);
    using To = decltype(target_type);
    for (const Span& span : spans) {
      if (span.count == 0) continue;
      if (span.source == nullptr) {
        std::memset(span.target, 0, span.count * sizeof(To));
      } else if (from != to || scale != 1) {
        Lanes::run([span, scale] {
          scale_run<Lanes>(static_cast<const From*>(span.source), static_cast<To*>(span.target),
                           span.count, static_cast<Math<From, To>>(scale));
        });
      } else if (span.source != span.target) {
        std::memcpy(span.target, span.source, span.count * sizeof(To));
      }
    }
  });
}

template <class Lanes>
void sum_with(c10::ScalarType dtype, int64_t count, c10::ArrayRef<Term> terms,
              c10::ArrayRef<void*> targets) {
  visit_element_type(dtype, [&](auto type) {
    using T = decltype(type);
    if (count == 0) return;
    if (terms.empty()) {
      for (void* target : targets) std::memset(target, 0, count * sizeof(T));
    } else {
      Lanes::run([=] { sum_run<Lanes, T>(count, terms, targets); });
    }
  });
}

std::vector<CpuVariant> detect_cpu_variants() {
  std::vector<CpuVariant> variants;
#ifdef FLEXREDUCE_AVX2
  // Every processor with AVX2 has F16C, which older versions of clang cannot ask about.
  if (__builtin_cpu_supports("avx2")) {
    variants.push_back({"avx2", pack_with<Avx2Lanes>, sum_with<Avx2Lanes>});
  }
#endif
  variants.push_back({"portable", pack_with<PortableLanes>, sum_with<PortableLanes>});
  return variants;
}

}  // namespace

c10::ArrayRef<CpuVariant> cpu_variants() {
  // It is never destroyed, since autograd's threads may outlive the statics.
  static const auto* variants = new std::vector<CpuVariant>(detect_cpu_variants());
  return *variants;
}

void weighted_sum(c10::ScalarType dtype, int64_t count, c10::ArrayRef<Term> terms,
                  c10::ArrayRef<void*> targets) {
  cpu_variants().front().weighted_sum(dtype, count, terms, targets);
}

}  // namespace flexreduce
