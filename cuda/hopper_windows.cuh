// The argument of Hopper's convolutions.
//
// Defines: those of hopper.cuh, the channels of the SOURCE and the TARGET, and for each of HEIGHT
// and WIDTH: kernel, stride, dilation, padding.
#pragma once
#include "hopper.cuh"

// The windows are those of one phase. `output` has the target's pixels, or the weight's parts.
struct HopperArgs {
  TensorMap source, other;
  u64 described[2][8];
  const void* bias;
  void* output;
  Divider grid[2];
  u32 images, windows, target_size[2];
  u32 tiles, splits, unused[10];
};

struct Window {
  int image, h, w;
};

DEV Window window(const HopperArgs& args, u32 index) {
  const u32 w = args.grid[1].split(index), h = args.grid[0].split(index);
  return {int(index), int(h), int(w)};
}
