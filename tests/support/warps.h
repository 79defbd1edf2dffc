// Enough of CUDA to run the attention kernels on a CPU. Each thread is a fiber, and they take turns between meetings.
// The warp-wide instructions follow the fragment layouts in NVIDIA's PTX manual.
#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define exp2f __builtin_exp2f
#define power_of_two __builtin_exp2f
#define log2f __builtin_log2f
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define EMULATED
#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __align__(n) alignas(n)
#define __launch_bounds__(...)

struct alignas(16) float4 { float x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx, gridDim;
constexpr int LARGEST = 512;
static jmp_buf scheduler, fibers[LARGEST];
static int arrived[LARGEST / 32 + 1], rounds[LARGEST / 32 + 1], threads;
static bool finished[LARGEST];

static float __int_as_float(unsigned bits) { float x; memcpy(&x, &bits, 4); return x; }
static int __float_as_int(float x) { int bits; memcpy(&bits, &x, 4); return bits; }
static void __threadfence() {}
static unsigned atomicInc(unsigned* at, unsigned most) { const unsigned old = *at; *at = old >= most ? 0 : old + 1; return old; }

// Unlike swapcontext, this makes no system call.
__attribute__((noinline)) static void pass(jmp_buf from, jmp_buf to) { if (!_setjmp(from)) _longjmp(to, 1); }

// Each warp has a place, and the last is the block's.
static void meet(int place, int count) {
    const int round = rounds[place];
    if (++arrived[place] == count) arrived[place] = 0, rounds[place]++;
    while (rounds[place] == round) pass(fibers[threadIdx.x], scheduler);
}
static void __syncthreads() { meet(LARGEST / 32, threads); }
static void __syncwarp() { meet(threadIdx.x / 32, 32); }

// A copy spoils its target at once, and arrives only when its thread waits for it.
static struct { void* to; const void* from; } copies[LARGEST][128];
static int started[LARGEST];
static void start_copy(void* to, const void* from, bool inside) {
    memset(to, 0xff, 16);
    copies[threadIdx.x][started[threadIdx.x]++] = {to, inside ? from : nullptr};
}
static void finish_copies() {
    for (int& left = started[threadIdx.x]; left;) {
        const auto [to, from] = copies[threadIdx.x][--left];
        from ? memcpy(to, from, 16) : memset(to, 0, 16);
    }
}

template <class T> static const T* shown(const T& own) {
    static T all[LARGEST];
    __syncwarp();
    all[threadIdx.x] = own;
    __syncwarp();
    return all + threadIdx.x / 32 * 32;
}
static float __shfl_xor_sync(unsigned, float own, int gap) { return shown(own)[threadIdx.x % 32 ^ gap]; }

static void load_pieces(unsigned (&r)[4], const unsigned short* row) {
    const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    const auto rows = shown(row);
    for (int m = 0; m < 4; m++) r[m] = rows[8 * m + g][2 * t] | unsigned(rows[8 * m + g][2 * t + 1]) << 16;
}
static void load_pieces(unsigned (&r)[4], const float* row) { load_pieces(r, (const unsigned short*)row); }
static void multiply_roughly(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    struct Parts { unsigned a[4], b[2]; };
    const Parts* lanes = shown(Parts{{a[0], a[1], a[2], a[3]}, {b0, b1}});
    const auto cut = [](unsigned bits) { return __int_as_float(bits & 0xffffe000); };
    for (int i = 0; i < 4; i++) {
        const int g = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
        for (int k = 0; k < 8; k++) c[i] += cut(lanes[4 * g + k % 4].a[i / 2 + k / 4 * 2]) * cut(lanes[4 * column + k % 4].b[k / 4]);
    }
}
static void load_transposed(unsigned (&r)[4], const unsigned short* row) {
    const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    const auto rows = shown(row);
    for (int m = 0; m < 4; m++) r[m] = rows[8 * m + 2 * t][g] | unsigned(rows[8 * m + 2 * t + 1][g]) << 16;
}

// Of bfloat16.
static unsigned rounded(float low, float high) {
    unsigned bits[2];
    memcpy(bits, &low, 4), memcpy(bits + 1, &high, 4);
    for (unsigned& word : bits) word = (word + 0x7fff + (word >> 16 & 1)) >> 16;
    return bits[0] | bits[1] << 16;
}
static void multiply(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    struct Parts { unsigned a[4], b[2]; };
    const Parts* lanes = shown(Parts{{a[0], a[1], a[2], a[3]}, {b0, b1}});
    const auto half = [](unsigned pair, int k) { return __int_as_float(pair >> 16 * (k % 2) << 16); };
    for (int i = 0; i < 4; i++) {
        const int g = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
        for (int k = 0; k < 16; k++)
            c[i] += half(lanes[4 * g + k % 8 / 2].a[i / 2 + k / 8 * 2], k) * half(lanes[4 * column + k % 8 / 2].b[k / 8], k);
    }
}

template <class Given> static void run_blocks(void (*kernel)(Given), const Given* given, int blocks, int count) {
    static void (*function)(Given);
    static const Given* arguments;
    static char stacks[LARGEST][1 << 16];
    static int made;
    function = kernel, arguments = given, threads = count, gridDim.x = blocks;
    for (; made < count; made++) {
        static ucontext_t fresh;
        getcontext(&fresh);
        fresh.uc_stack.ss_sp = stacks[made], fresh.uc_stack.ss_size = sizeof stacks[made], threadIdx.x = made;
        makecontext(&fresh, [] {
            for (;;) pass(fibers[threadIdx.x], scheduler), function(*arguments), finished[threadIdx.x] = true;
        }, 0);
        if (!_setjmp(scheduler)) setcontext(&fresh);
    }
    for (int turn = 0; turn < blocks; turn++) {
        blockIdx.x = (turn + 1LL) * 1000003 % blocks;  // A card keeps no order among them either.
        memset(finished, 0, sizeof finished);
        for (int left = count; left;) {
            left = 0;
            for (threadIdx.x = 0; int(threadIdx.x) < count; threadIdx.x++)
                if (!finished[threadIdx.x]) left++, pass(scheduler, fibers[threadIdx.x]);
        }
    }
}
