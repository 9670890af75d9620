// Compares the layouts in tensor_cores.h, which follow the PTX manual, with those that CUTLASS gives for the same
// instructions in cute/atom/mma_traits_sm80.hpp and copy_traits_sm75.hpp. devices/tests/programs/flash.rs runs it.
#include "kernel.h"

using tensor_cores::Operands;
using tensor_cores::require;

// A digit of a number, and what each unit of it adds to a place.
struct Digit {
    int size, stride;
};

// Maps a lane, and the number of one of its values, to a place. The lowest digits come first.
struct Layout {
    Digit of_lane[2], of_value[3];

    int place(int lane, int value) const {
        int place = 0;
        for (const Digit& digit : of_lane) {
            place += lane % digit.size * digit.stride;
            lane /= digit.size;
        }
        for (const Digit& digit : of_value) {
            place += value % digit.size * digit.stride;
            value /= digit.size;
        }
        return place;
    }
};

// Of SM80_16x8x16_F32BF16BF16F32_TN. The places are m + 16 k, n + 8 k and m + 16 n.
constexpr Layout LEFT{{{4, 32}, {8, 1}}, {{2, 16}, {2, 8}, {2, 128}}};
constexpr Layout RIGHT{{{4, 16}, {8, 1}}, {{2, 8}, {2, 64}, {1, 0}}};
constexpr Layout SUMS{{{4, 32}, {8, 1}}, {{2, 16}, {2, 8}, {1, 0}}};

// Of SM75_U32x4_LDSM_N and SM75_U16x8_LDSM_T. Values and places are bits, and each lane names 128 places in turn.
constexpr Layout LOADED{{{32, 32}, {1, 0}}, {{32, 1}, {4, 1024}, {1, 0}}};
constexpr Layout TRANSPOSED{{{4, 256}, {8, 16}}, {{16, 1}, {2, 128}, {4, 1024}}};

// Integers that bf16 holds exactly, in no pattern that a wrong layout would keep.
float left_at(int place) { return place * place % 251 - place % 7; }
float right_at(int place) { return place * place * place % 241 - place % 5; }

void products_have_the_layouts_of_cutlass() {
    Operands lanes[32];
    for (int lane = 0; lane < 32; ++lane) {
        for (int pair = 0; pair < 4; ++pair) {
            const float first = left_at(LEFT.place(lane, 2 * pair));
            lanes[lane].left[pair] = pack(first, left_at(LEFT.place(lane, 2 * pair + 1)));
        }
        for (int pair = 0; pair < 2; ++pair) {
            const float first = right_at(RIGHT.place(lane, 2 * pair));
            lanes[lane].right[pair] = pack(first, right_at(RIGHT.place(lane, 2 * pair + 1)));
        }
    }
    for (int lane = 0; lane < 32; ++lane) {
        float sums[4] = {0, 1, 2, 3};
        tensor_cores::multiply_add(sums, lanes, lane);
        for (int value = 0; value < 4; ++value) {
            const int m = SUMS.place(lane, value) % 16;
            const int n = SUMS.place(lane, value) / 16;
            float expected = value;
            for (int k = 0; k < 16; ++k) expected += left_at(m + 16 * k) * right_at(n + 8 * k);
            require(sums[value] == expected, "a product has another layout");
        }
    }
}

void loads_have_the_layout(const Layout& layout, bool transposes) {
    Operands lanes[32];
    for (int element = 0; element < 256; ++element) lanes[element / 8].row[element % 8] = element;
    for (int lane = 0; lane < 32; ++lane) {
        unsigned blocks[4];
        tensor_cores::load_blocks(blocks, lanes, lane, transposes);
        for (int value = 0; value < 8; ++value) {
            const int element = blocks[value / 2] >> value % 2 * 16 & 0xffff;
            require(16 * element == layout.place(lane, 16 * value), "a load has another layout");
        }
    }
}

int main() {
    products_have_the_layouts_of_cutlass();
    loads_have_the_layout(LOADED, false);
    loads_have_the_layout(TRANSPOSED, true);
}
