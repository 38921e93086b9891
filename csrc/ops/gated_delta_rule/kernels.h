// The gated delta rule, for the CPU and CUDA alike. team.h explains `team`.
//
// A sequence is one head of one batch entry. It has a float state S[K, V], and for each token:
//   e = v - exp(g) S^T k        how far the decayed state is from recalling v at k
//   S = exp(g) S + beta k e^T
//   o = scale S^T q
// States stay in global memory, so K and V have no limit.
#pragma once

#include <cmath>
#include <cstdint>

#include "csrc/ops/common/floats.h"
#include "csrc/ops/common/team.h"

namespace opvet::ops::gated_delta_rule {

template <typename T>
struct Inputs {
  const T* q;         // [batch, length, heads, K]
  const T* k;         // [batch, length, heads, K]
  const T* v;         // [batch, length, heads, V]
  const float* g;     // [batch, length, heads]
  const float* beta;  // [batch, length, heads]
  int64_t length, heads, K, V;
  float scale;

  // The index into [batch, length, heads] of a sequence's token at time t.
  OPVET_DEVICE int64_t Token(int64_t sequence, int64_t t) const {
    return (sequence / heads * length + t) * heads + sequence % heads;
  }

  // Takes the state over one token, and leaves that token's e[V]. `after` may be `before`.
  template <typename Team>
  OPVET_DEVICE void Advance(Team team, int64_t token, const float* before, float* after,
                            float* e) const {
    const T* key = k + token * K;
    const T* value = v + token * V;
    const float decay = expf(g[token]);
    const float rate = beta[token];
    const int64_t stride = V;
    team.ColumnSums(
        K, V, [=](int64_t i, int64_t j) { return key[i] * before[i * stride + j]; },
        [=](int64_t j, float recalled) { e[j] = value[j] - decay * recalled; });
    team.ForEach(
        K, V, [=](int64_t i) { return rate * key[i]; },
        [=](int64_t i, int64_t j, float beta_k) {
          after[i * stride + j] = decay * before[i * stride + j] + beta_k * e[j];
        });
  }
};

// An item is a sequence.
template <typename T>
struct ForwardKernel {
  Inputs<T> in;
  T* out;          // [batch, length, heads, V]
  float* states;   // [sequences, K, V]: initial on entry, final on exit
  float* scratch;  // [sequences, V]

  template <typename Team>
  OPVET_DEVICE void Run(Team team, int64_t sequence) const {
    const int64_t K = in.K, V = in.V;
    const float scale = in.scale;
    float* state = states + sequence * K * V;
    for (int64_t t = 0; t < in.length; ++t) {
      const int64_t token = in.Token(sequence, t);
      const T* q = in.q + token * K;
      T* o = out + token * V;
      in.Advance(team, token, state, state, scratch + sequence * V);
      team.ColumnSums(
          K, V, [=](int64_t i, int64_t j) { return q[i] * state[i * V + j]; },
          [=](int64_t j, float sum) { o[j] = scale * sum; });
    }
  }
};

// An item is a sequence.
//
// Backward needs every state, last first. Undoing a step would divide by the decay, and keeping
// them all takes `length` states. So one pass keeps the state before each chunk of tokens, and each
// chunk is replayed when its turn comes. Chunks of sqrt(length) tokens need 2 sqrt(length) states.
template <typename T>
struct BackwardKernel {
  Inputs<T> in;
  const float* initial_states;  // [sequences, K, V]
  const T* grad_out;
  T *grad_q, *grad_k, *grad_v;
  float *grad_g, *grad_beta;
  float* grad_states;  // [sequences, K, V]: of the final state on entry, of the initial on exit

  int64_t chunks, chunk_length;
  float* state_scratch;   // [sequences, chunks + chunk_length, K, V]
  float* vector_scratch;  // [sequences, 1 + chunk_length, V]

  template <typename Team>
  OPVET_DEVICE void Run(Team team, int64_t sequence) const {
    const int64_t size = in.K * in.V;
    float* checkpoints = state_scratch + sequence * (chunks + chunk_length) * size;
    float* replayed = checkpoints + chunks * size;
    float* du = vector_scratch + sequence * (1 + chunk_length) * in.V;
    float* errors = du + in.V;
    if (chunks == 0) return;

    const float* initial = initial_states + sequence * size;
    team.ForEach(size, [=](int64_t i) { checkpoints[i] = initial[i]; });
    for (int64_t t = 0; t < (chunks - 1) * chunk_length; ++t) {
      float* next = checkpoints + (t / chunk_length + 1) * size;
      in.Advance(team, in.Token(sequence, t), t % chunk_length ? next : next - size, next, errors);
    }

    for (int64_t chunk = chunks - 1; chunk >= 0; --chunk) {
      const int64_t start = chunk * chunk_length;
      const int64_t steps = chunk == chunks - 1 ? in.length - start : chunk_length;
      const auto state = [=](int64_t steps_taken) {
        return steps_taken == 0 ? checkpoints + chunk * size : replayed + (steps_taken - 1) * size;
      };
      for (int64_t s = 0; s < steps; ++s) {
        in.Advance(team, in.Token(sequence, start + s), state(s), state(s + 1), errors + s * in.V);
      }
      for (int64_t s = steps - 1; s >= 0; --s) {
        Retreat(team, in.Token(sequence, start + s), state(s), state(s + 1), errors + s * in.V,
                grad_states + sequence * size, du);
      }
    }
  }

  // Writes one token's gradients, and takes dS from the state after it to the state before it.
  // With a = exp(g), P the state before, S the state after, and u = beta e:
  //   dq = scale S do            dS += scale q do^T
  //   du = dS^T k                dv = beta du                dbeta = <du, e>
  //   dk = dS u - a P dv         dP = a (dS - k dv^T)        dg = <dP, P>
  template <typename Team>
  OPVET_DEVICE void Retreat(Team team, int64_t token, const float* P, const float* S,
                            const float* e, float* dS, float* du) const {
    const int64_t K = in.K, V = in.V;
    const float scale = in.scale, a = expf(in.g[token]), beta = in.beta[token];
    const T *q = in.q + token * K, *k = in.k + token * K, *d_o = grad_out + token * V;
    T *dq = grad_q + token * K, *dk = grad_k + token * K, *dv = grad_v + token * V;
    float *dg = grad_g + token, *dbeta = grad_beta + token;

    team.RowSums(
        K, V, [=](int64_t i, int64_t j) { return S[i * V + j] * d_o[j]; },
        [=](int64_t i, float sum) { dq[i] = scale * sum; });
    team.ForEach(
        K, V, [=](int64_t i) { return scale * q[i]; },
        [=](int64_t i, int64_t j, float scale_q) { dS[i * V + j] += scale_q * d_o[j]; });

    // Later lines use beta * du rather than dv, which is rounded to T.
    team.ColumnSums(
        K, V, [=](int64_t i, int64_t j) { return k[i] * dS[i * V + j]; },
        [=](int64_t j, float sum) {
          du[j] = sum;
          dv[j] = beta * sum;
        });
    team.RowSums(
        K, V, [=](int64_t i, int64_t j) { return dS[i * V + j] * e[j] - a * du[j] * P[i * V + j]; },
        [=](int64_t i, float sum) { dk[i] = beta * sum; });
    team.ForEach(
        K, V, [=](int64_t i) { return beta * k[i]; },
        [=](int64_t i, int64_t j, float beta_k) {
          dS[i * V + j] = a * (dS[i * V + j] - beta_k * du[j]);
        });

    const float du_dot_e = team.Sum(V, [=](int64_t j) { return du[j] * e[j]; });
    const float dP_dot_P = team.Sum(K * V, [=](int64_t i) { return dS[i] * P[i]; });
    team.ForEach(1, [=](int64_t) {
      *dbeta = du_dot_e;
      *dg = dP_dot_P;
    });
  }
};

}  // namespace opvet::ops::gated_delta_rule
