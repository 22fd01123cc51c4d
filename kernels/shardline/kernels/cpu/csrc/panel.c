// The float product behind attention and unquantized weights. It is bound by FMA throughput: a
// block of 4 rows by PANEL_VECTORS vectors of sums stays in registers along the whole depth.
#include "vector.h"

typedef struct {
    float *values;
    long stride; // between rows
} Panel;

INLINE Panel panel_at(Panel panel, long row, long column) {
    return (Panel){panel.values + row * panel.stride + column, panel.stride};
}

INLINE void add_block(Panel c, Panel a, Panel b, int rows, int vectors, long depth) {
    Floats sums[4][PANEL_VECTORS];
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int j = 0; j < vectors; j++) sums[i][j] = load(panel_at(c, i, j * LANES).values);
    }
    for (long k = 0; k < depth; k++) {
        UNROLL
        for (int i = 0; i < rows; i++) {
            Floats factor = splat(a.values[i * a.stride + k]);
            UNROLL
            for (int j = 0; j < vectors; j++)
                sums[i][j] =
                    multiply_add(factor, load(panel_at(b, k, j * LANES).values), sums[i][j]);
        }
    }
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int j = 0; j < vectors; j++) store(panel_at(c, i, j * LANES).values, sums[i][j]);
    }
}

INLINE void add_columns(Panel c, Panel a, Panel b, long rows, int vectors, long depth) {
    long i = 0;
    for (; i + 4 <= rows; i += 4)
        add_block(panel_at(c, i, 0), panel_at(a, i, 0), b, 4, vectors, depth);
    c = panel_at(c, i, 0), a = panel_at(a, i, 0);
    if (rows - i == 3) add_block(c, a, b, 3, vectors, depth);
    if (rows - i == 2) add_block(c, a, b, 2, vectors, depth);
    if (rows - i == 1) add_block(c, a, b, 1, vectors, depth);
}

// c [rows, columns] += a [rows, depth] * b [depth, columns]. `columns` is a multiple of LANES.
static void add_product(Panel c, Panel a, Panel b, long rows, long columns, long depth) {
    long j = 0;
    for (; j + PANEL_VECTORS * LANES <= columns; j += PANEL_VECTORS * LANES)
        add_columns(panel_at(c, 0, j), a, panel_at(b, 0, j), rows, PANEL_VECTORS, depth);
    for (; PANEL_VECTORS > 2 && j + 2 * LANES <= columns; j += 2 * LANES)
        add_columns(panel_at(c, 0, j), a, panel_at(b, 0, j), rows, 2, depth);
    if (j < columns) add_columns(panel_at(c, 0, j), a, panel_at(b, 0, j), rows, 1, depth);
}
