// What comes before both attention.cu and attention_decoding.cu.
//
// Defined before this: SLOTS (the operands' names), ELEMENT, WIDTH (features, a multiple of 16), THREADS, ARCHITECTURE,
// MOST_PARTS, BACKWARD, BFLOAT, the routine's flags in capitals, and for 16-bit floats HALF, PTX's name for the type.

typedef ELEMENT Element;
enum { SLOTS, OPERANDS };
struct Layout { long long offset, batch, head, row, column; };  // in bytes
struct Arguments {
    char* base[OPERANDS];
    Layout layout[OPERANDS];
    int heads, queries, keys, parts;
    float scale, boost;
    unsigned long long threshold, skipped;

    template <class T> __device__ T* at(int operand, int batch = 0, int head = 0, int row = 0) const {
        const Layout& steps = layout[operand];
        return (T*)(base[operand] + (steps.offset + batch * steps.batch + head * steps.head + row * steps.row));
    }
};

constexpr int PACK = 16 / sizeof(Element);
constexpr float LOG2_E = 1.4426950408889634f;
#define INFINITE __int_as_float(0x7f800000)
#define UNROLLED _Pragma("unroll")
#define INLINE static __device__ __forceinline__

struct __align__(16) Pack { unsigned words[4]; };

