// What flash attention does with matrices: it copies them to shared memory, multiplies them and stores them.
//
// A block of four warps owns some positions of one head, and each warp STRIPES stripes of 16 of them. The positions
// that they meet pass by in tiles of STEP. Rows are padded with zeros to WIDTH features. If HOLDS, a warp keeps its own
// rows in registers, and else it loads them again for each tile.

#define EACH_OF(i, count) UNROLLED for (int i = 0; i < (count); ++i)

constexpr int THREADS = 128;
constexpr int OWNED_BY_WARP = 16 * STRIPES;
constexpr int OWNED = 4 * OWNED_BY_WARP;
// An odd multiple of 16 bytes, so that the eight rows of a block of 8 by 8 lie in different banks.
constexpr int PITCH = WIDTH + 8;

FUNCTION int lane() { return threadIdx.x % 32; }
FUNCTION int first_of_warp() { return threadIdx.x / 32 * OWNED_BY_WARP; }

// A thread has elements in two rows of each stripe.
constexpr int ROWS = 2 * STRIPES;

// The place of one of its rows among those of the block.
FUNCTION int place_of_row(int row) {
    const unsigned thread = thread_here();
    return thread / 32 * OWNED_BY_WARP + 8 * row + thread % 32 / 4;
}

// It has two of every eight columns.
FUNCTION int place_of_column(int column) { return column / 2 * 8 + lane() % 4 * 2 + column % 2; }

// A thread's part of a matrix of sums, with a row for each position that the warp owns.
template <int SIZE> struct Sums {
    static constexpr int COLUMNS = SIZE / 4;
    f32 blocks[STRIPES][SIZE / 8][4] = {};

    METHOD f32& operator()(int row, int column) {
        return blocks[row / 2][column / 2][row % 2 * 2 + column % 2];
    }
};

typedef Sums<STEP> Scores;
typedef Sums<WIDTH> Features;
constexpr int COLUMNS = Scores::COLUMNS;

// One head of one sample, in a tensor of [batch, positions, heads, features]. Within a sample, offsets have 32 bits.
template <class Element> struct Matrix {
    Element* start;
    int positions, width, stride;

    METHOD Element* at(int position, int feature) const {
        return start + (unsigned)(position * stride + feature);
    }
};

template <class Element>
FUNCTION Matrix<Element> matrix_of(Element* tensor, int sample, int head, int positions, int heads, int width) {
    return {tensor + ((i64)sample * positions * heads + head) * width, positions, width, heads * width};
}

template <int COUNT> struct alignas(16) SharedRows {
    bf16 at[COUNT][PITCH];

    // Has the block start to copy the rows from `first` on. Eight threads take 128 bytes that lie together.
    METHOD void fetch(const Matrix<const bf16>& matrix, int first) {
        const unsigned thread = thread_here();
        const int own_row = thread / 8;
        const int own_feature = thread % 8 * 8;
        EACH_OF(pass, COUNT / 16) {
            const int row = own_row + 16 * pass;
            const bf16* from = matrix.at(first + row, own_feature);
            EACH_OF(part, (WIDTH + 63) / 64) {
                const int feature = own_feature + 64 * part;
                const bool is_there = first + row < matrix.positions && feature < matrix.width;
                if (WIDTH % 64 == 0 || feature < WIDTH) start_copy(&at[row][feature], from + 64 * part, is_there);
            }
        }
    }
};

typedef SharedRows<STEP> TileRows;
typedef SharedRows<OWNED> OwnRows;

// A warp's own rows, as the left operand of products.
struct Left {
    const OwnRows& rows;
    unsigned held[STRIPES][WIDTH / 16][4];

    METHOD void load(unsigned (&blocks)[4], int stripe, int part) const {
        load_blocks(blocks, &rows.at[first_of_warp() + 16 * stripe + lane() % 16][16 * part + lane() / 16 * 8]);
    }

    // To be called once the rows have arrived.
    METHOD void hold() {
        if (!HOLDS) return;
        EACH_OF(stripe, STRIPES) EACH_OF(part, WIDTH / 16) load(held[stripe][part], stripe, part);
    }

    // The dot products of these rows with those of a tile.
    METHOD Scores times_transposed(const TileRows& tile) {
        Scores products;
        const int own_row = lane() / 16 * 8 + lane() % 8;
        const int own_feature = lane() / 8 % 2 * 8;
        EACH_OF(part, WIDTH / 16) {
            if (!HOLDS) EACH_OF(stripe, STRIPES) load(held[stripe][part], stripe, part);
            EACH_OF(pair, STEP / 16) {
                unsigned right[4];
                load_blocks(right, &tile.at[16 * pair + own_row][16 * part + own_feature]);
                EACH_OF(stripe, STRIPES) {
                    multiply_add(products.blocks[stripe][2 * pair], held[stripe][part], right[0], right[1]);
                    multiply_add(products.blocks[stripe][2 * pair + 1], held[stripe][part], right[2], right[3]);
                }
            }
        }
        return products;
    }
};

// Adds the rows of a tile, with weights that are rounded to bf16. Sums lie in the lanes just as a left operand must, so
// the weights never leave their registers.
FUNCTION void add_weighted(Features& sums, const Scores& weights, const TileRows& tile) {
    EACH_OF(part, STEP / 16) {
        unsigned left[STRIPES][4];
        EACH_OF(stripe, STRIPES) EACH_OF(block, 4) {
            const f32* neighbours = weights.blocks[stripe][2 * part + block / 2] + block % 2 * 2;
            left[stripe][block] = pack(neighbours[0], neighbours[1]);
        }
        EACH_OF(pair, WIDTH / 16) {
            unsigned right[4];
            load_transposed_blocks(right, &tile.at[16 * part + lane() % 16][16 * pair + lane() / 16 * 8]);
            EACH_OF(stripe, STRIPES) {
                multiply_add(sums.blocks[stripe][2 * pair], left[stripe], right[0], right[1]);
                multiply_add(sums.blocks[stripe][2 * pair + 1], left[stripe], right[2], right[3]);
            }
        }
    }
}

FUNCTION void scale_row(Features& sums, int row, f32 factor) {
    EACH_OF(column, Features::COLUMNS) sums(row, column) *= factor;
}

FUNCTION void scale_all(Features& sums, f32 factor) {
    EACH_OF(row, ROWS) scale_row(sums, row, factor);
}

// Stores the block's rows, from `first` on. They pass through the warp's part of `spare`, to leave 16 bytes at a time.
FUNCTION void store_rows(const Matrix<bf16>& matrix, int first, Features& sums, OwnRows& spare) {
    struct alignas(16) Eight {
        unsigned pairs[4];
    };
    EACH_OF(row, ROWS) EACH_OF(pair, WIDTH / 8) {
        bf16* to = &spare.at[place_of_row(row)][place_of_column(2 * pair)];
        *(unsigned*)to = pack(sums(row, 2 * pair), sums(row, 2 * pair + 1));
    }
    __syncwarp();
    EACH_OF(pass, OWNED_BY_WARP / 4) EACH_OF(part, (WIDTH + 63) / 64) {
        const int row = first_of_warp() + 4 * pass + lane() / 8;
        const int feature = 64 * part + lane() % 8 * 8;
        if (first + row >= matrix.positions || feature >= matrix.width) continue;
        *(Eight*)matrix.at(first + row, feature) = *(const Eight*)&spare.at[row][feature];
    }
}

// In f32, the four lanes of a row fill a sector of 32 bytes as they are.
FUNCTION void store_rows(const Matrix<f32>& matrix, int first, Features& sums, OwnRows&) {
    struct alignas(8) Two {
        f32 first, second;
    };
    EACH_OF(row, ROWS) EACH_OF(pair, WIDTH / 8) {
        const int position = first + place_of_row(row);
        if (position >= matrix.positions || 8 * pair >= matrix.width) continue;
        *(Two*)matrix.at(position, place_of_column(2 * pair)) = {sums(row, 2 * pair), sums(row, 2 * pair + 1)};
    }
}
