// Warp vote functions, on top of emulated-primitives.h.
inline unsigned __ballot_sync(unsigned, bool predicate) {
  const bool* predicates = allGather(predicate);
  unsigned mask = 0;
  for (int lane = 0; lane < 32; lane++) mask |= unsigned(predicates[lane]) << lane;
  return mask;
}

inline bool __all_sync(unsigned, bool predicate) { return __ballot_sync(~0u, predicate) == ~0u; }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
