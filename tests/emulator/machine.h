// What an emulated kernel and the emulated driver know of each other.
#pragma once

struct Dimension {
  unsigned x;
};

struct Machine {
  Dimension thread, block, grid;
  char* dynamic_shared;
  // Waits for the whole block.
  void (*barrier)();
  // Waits for the warp. The last lane to arrive calls `action` with every lane's `operands`.
  void (*with_warp)(void* operands, void (*action)(void* const* operands));
};

struct Entry {
  unsigned threads, args_size;
  void (*run)(const void* args);
  Machine** machine;
};
