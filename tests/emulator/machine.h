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
  // Waits until another thread calls `wake`.
  void (*sleep)(), (*wake)();
};

struct Entry {
  unsigned threads, args_size;
  void (*run)(const void* args);
  bool (*has_padding)();
  Machine** machine;
};
