// Loads that widen and stores that round, one vector at a time, for each instruction set.
// Vectors go by reference, because passing one by value depends on the instruction set.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/element_types.h"

#if defined(__x86_64__)
#include <immintrin.h>
#define FLEXREDUCE_AVX2 __attribute__((target("avx2,f16c")))
#endif

namespace flexreduce {

// SSE2 or NEON, as the compiler sees fit.
struct PortableLanes {
  typedef float Floats __attribute__((vector_size(16)));
  typedef double Doubles __attribute__((vector_size(16)));

  // Compiles a loop, and everything that it calls, for this instruction set.
  template <class Loop>
  __attribute__((flatten)) static void run(Loop loop) {
    loop();
  }

  template <class T, class Vector>
  static void load(const T* source, Vector& vector) {
    if constexpr (std::is_floating_point_v<T>) {
      std::memcpy(&vector, source, sizeof vector);
    } else {
      vector = Floats{source[0], source[1], source[2], source[3]};
    }
  }

  template <class T, class Vector>
  static void store(const Vector& vector, T* target) {
    if constexpr (std::is_floating_point_v<T>) {
      std::memcpy(target, &vector, sizeof vector);
    } else {
      for (int lane = 0; lane < 4; ++lane) target[lane] = T(vector[lane]);
    }
  }
};

#ifdef FLEXREDUCE_AVX2
struct Avx2Lanes {
  typedef float Floats __attribute__((vector_size(32)));
  typedef double Doubles __attribute__((vector_size(32)));
  typedef uint32_t Words __attribute__((vector_size(32)));

  template <class Loop>
  FLEXREDUCE_AVX2 __attribute__((flatten)) static void run(Loop loop) {
    loop();
  }

  FLEXREDUCE_AVX2 static void load(const double* source, Doubles& vector) {
    vector = _mm256_loadu_pd(source);
  }
  FLEXREDUCE_AVX2 static void load(const float* source, Floats& vector) {
    vector = _mm256_loadu_ps(source);
  }
  FLEXREDUCE_AVX2 static void load(const c10::Half* source, Floats& vector) {
    vector = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
  }
  FLEXREDUCE_AVX2 static void load(const c10::BFloat16* source, Floats& vector) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source));
    vector = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
  }

  FLEXREDUCE_AVX2 static void store(const Doubles& vector, double* target) {
    _mm256_storeu_pd(target, vector);
  }
  FLEXREDUCE_AVX2 static void store(const Floats& vector, float* target) {
    _mm256_storeu_ps(target, vector);
  }
  FLEXREDUCE_AVX2 static void store(const Floats& vector, c10::Half* target) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(target),
                     _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT));
  }
  FLEXREDUCE_AVX2 static void store(const Floats& vector, c10::BFloat16* target) {
    const Words bits = (Words)vector;
    const Words nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    // Rounding could carry a NaN's payload into its sign, and leave a zero.
    const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(vector, vector, _CMP_UNORD_Q));
    const __m256i words =
        _mm256_blendv_epi8((__m256i)nearest_even, _mm256_set1_epi32(0x7FC0), is_nan);
    _mm_storeu_si128(
        reinterpret_cast<__m128i*>(target),
        _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
  }
};
#endif

// The vector that holds arithmetic on elements of type T, and how many of them it holds.
template <class Lanes, class T>
using VectorOf =
    std::conditional_t<std::is_same_v<T, double>, typename Lanes::Doubles, typename Lanes::Floats>;

template <class Lanes, class T>
constexpr int64_t kWidth = sizeof(VectorOf<Lanes, T>) / sizeof(Math<T>);

}  // namespace flexreduce
