// Dividing a product among a team, as a grid: so many parts of its rows by so many of its panels.
//
// Rows alone keep each activation in one core's cache from layer to layer, but then every thread
// reads all the weights. The grid depends on nothing but the product and the size of the team.
#pragma once

#include "../team.h"

// Cycles to fetch a byte, on Zen 5.
#define FROM_MEMORY 0.1f  // prefetched
#define FROM_ANOTHER_CORE 0.25f

typedef struct {
  int64_t rows, panels;
  int64_t block;      // the most rows that pass over a panel together
  float multiply;     // cycles for one row and one panel
  float prepare;      // cycles for one row, which each thread that has the row spends
  float panel_bytes;  // of weights
  float row_bytes;    // of a row's input and results
} acc_work;

typedef struct {
  int64_t rows, panels, blocks, columns;
  int64_t blocks_each, panels_each;  // the most that a thread has
} acc_grid;

static inline acc_grid acc_grid_for(const acc_work *w, int threads) {
  acc_grid best = {0};
  float least = __builtin_inff();
  for (int columns = 1; columns <= threads && columns <= w->panels; columns++) {
    const int64_t bands = acc_max(acc_min(threads / columns, w->rows), 1);
    const int64_t rows = acc_ceildiv(w->rows, bands), blocks = acc_ceildiv(rows, w->block);
    // Weights arrive during the arithmetic, which hides most of the smaller of the two.
    const float multiply = rows * w->multiply, read = w->panel_bytes * FROM_MEMORY;
    const float foreign = w->row_bytes * FROM_ANOTHER_CORE * (columns - 1) / columns / columns;
    const float panel = __builtin_sqrtf(multiply * multiply + read * read);
    const float cost = acc_ceildiv(w->panels, columns) * panel + rows * (w->prepare + foreign);
    if (cost >= least) continue;
    least = cost, best = (acc_grid){w->rows, w->panels, bands * blocks,
                                    columns, blocks,    acc_ceildiv(w->panels, columns)};
  }
  return best;
}

// An item is a panel of a cell. Each thread's share is its own cells, and those that the grid
// leaves out have empty ones.
static inline acc_queue acc_queue_for(const acc_team *team, const acc_grid *g, const acc_work *w) {
  const float multiply_adds = 32 * w->multiply * w->rows * w->panels;  // that take as long in fp32
  return acc_queue_of(team, team->count * g->blocks_each * g->panels_each, multiply_adds);
}

// A thread's cells are neighbours: successive blocks, with the same panels.
typedef struct {
  acc_range rows, panels;
  acc_range next_rows;  // those that its thread will do next, if there are any
  int is_first;         // of its thread's blocks
} acc_cell;

static inline acc_cell acc_cell_of(const acc_grid *g, int64_t number) {
  const int64_t owner = number / g->blocks_each, turn = number % g->blocks_each;
  const int64_t block = owner / g->columns * g->blocks_each + turn;
  const acc_range rows = {0, g->rows};
  if (block >= g->blocks) return (acc_cell){0};
  return (acc_cell){
      .rows = acc_part(rows, g->blocks, block),
      .panels = acc_part((acc_range){0, g->panels}, g->columns, owner % g->columns),
      .next_rows =
          turn + 1 < g->blocks_each ? acc_part(rows, g->blocks, block + 1) : (acc_range){0},
      .is_first = turn == 0,
  };
}
