// What the emulated driver puts into the 128 bytes of a CUtensorMap. Its lines have 128 bytes, and
// are swizzled.
#pragma once

struct alignas(64) TensorMap {
  enum : int { FLOAT32 = 7, BFLOAT16 = 9, TFLOAT32 = 11 };

  const char* address;
  // In bytes, from the second axis on.
  unsigned long strides[3];
  unsigned sizes[4], steps[4], box[3];
  int type, rank;
  // Of an im2col map: how many it loads at once, and how far its corners lie from the tensor's.
  unsigned windows;
  int lower[2], upper[2], unused[6];

  int element_size() const { return type == BFLOAT16 ? 2 : 4; }
};
static_assert(sizeof(TensorMap) == 128);
