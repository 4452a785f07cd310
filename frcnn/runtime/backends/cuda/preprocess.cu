// Resizes, normalises and pads one frame: the operations of ../../preprocess.py, in order.
// This is also plain C, so that the two can be compared bit for bit without a GPU.

#ifdef __CUDACC__
#define FUNCTION static __device__ __forceinline__
#else
#define FUNCTION static
#endif

// kernel.py has the same numbers, and lays out the same fields.
enum { IN_FLOAT, AS_PILLOW, AS_OPENCV, ONLY_COPY };

typedef struct {
    const unsigned char *pixels;
    void *image;  // float (channels, padded_height, padded_width), unless ONLY_COPY
    int *size;    // receives (resized_height, resized_width)
    const int *down, *across;  // AS_PILLOW and AS_OPENCV: the tables of ../../byte_resizes.py
    long long row_stride, column_stride, band_offsets[4];  // in bytes
    int height, width, resized_height, resized_width, padded_height, padded_width;
    int channels, is_16_bit;
    int down_taps, across_taps;  // how many weights follow the first number in a table's row
    int method;  // with ONLY_COPY, for a standalone graph, image is uint8 (height, width, channels)
    float gain[4], bias[4];
} Job;

typedef struct {
    int first, second;
    float weight;
} Taps;

FUNCTION Taps taps(int index, int old_size, int new_size) {
    float scale = (float)old_size / (float)new_size;
    float at = scale * ((float)index + 0.5f) - 0.5f;
    Taps t;
    at = at > 0.0f ? at : 0.0f;
    t.first = (int)at < old_size - 1 ? (int)at : old_size - 1;
    t.second = t.first < old_size - 1 ? t.first + 1 : t.first;
    t.weight = at - (float)t.first;
    return t;
}

FUNCTION float blend(float a, float b, float weight) { return (b - a) * weight + a; }

FUNCTION float sample(const Job *job, int row, int column, int channel) {
    const unsigned char *at = job->pixels + row * job->row_stride + column * job->column_stride +
                              job->band_offsets[channel];
    return job->is_16_bit ? (float)*(const unsigned short *)at : (float)*at;
}

FUNCTION float down_column(const Job *job, Taps y, int column, int channel) {
    float a = sample(job, y.first, column, channel), b = sample(job, y.second, column, channel);
    return blend(a, b, y.weight);
}

FUNCTION float in_float(const Job *job, int row, int column, int channel) {
    Taps y = taps(row, job->height, job->resized_height);
    Taps x = taps(column, job->width, job->resized_width);
    float left = down_column(job, y, x.first, channel), right = down_column(job, y, x.second, channel);
    return blend(left, right, x.weight);
}

FUNCTION int within(int value, int count) { return value < 0 ? 0 : value < count ? value : count - 1; }

FUNCTION int byte_at(const Job *job, int row, int column, int channel) {
    int value = (int)sample(job, within(row, job->height), within(column, job->width), channel);
    return job->is_16_bit ? (value + 128) / 257 : value;
}

// Both go across first. Pillow rounds that to a byte, and OpenCV keeps seven more bits.
FUNCTION int in_bytes(const Job *job, int row, int column, int channel) {
    const int *y = job->down + row * (1 + job->down_taps);
    const int *x = job->across + column * (1 + job->across_taps);
    int is_pillow = job->method == AS_PILLOW, half = 1 << 21, sum = 0;
    for (int i = 0; i < job->down_taps; i++) {
        int line = 0;
        for (int j = 0; j < job->across_taps; j++)
            line += x[1 + j] * byte_at(job, y[0] + i, x[0] + j, channel);
        sum += is_pillow ? y[1 + i] * ((line + half) >> 22) : (y[1 + i] * (line >> 4)) >> 16;
    }
    return is_pillow ? (sum + half) >> 22 : (sum + 2) >> 2;
}

FUNCTION void copy_pixel(const Job *job, int row, int column) {
    unsigned char *pixel = (unsigned char *)job->image + (row * job->width + column) * job->channels;
    for (int c = 0; c < 4 && c < job->channels; c++) pixel[c] = byte_at(job, row, column, c);
}

FUNCTION void resize_pixel(const Job *job, int row, int column) {
    int inside = row < job->resized_height && column < job->resized_width;
    for (int c = 0; c < 4 && c < job->channels; c++) {
        float value = 0.0f;
        if (inside) {
            value = job->method == IN_FLOAT ? in_float(job, row, column, c)
                                            : (float)in_bytes(job, row, column, c);
            value = value * job->gain[c] + job->bias[c];
        }
        ((float *)job->image)[(c * job->padded_height + row) * job->padded_width + column] = value;
    }
    if (row == 0 && column == 0) {
        job->size[0] = job->resized_height;
        job->size[1] = job->resized_width;
    }
}

FUNCTION void write_pixel(const Job *job, int row, int column) {
    job->method == ONLY_COPY ? copy_pixel(job, row, column) : resize_pixel(job, row, column);
}

#ifdef __CUDACC__
extern "C" __global__ void preprocess(const __grid_constant__ Job job) {
    int column = blockIdx.x * blockDim.x + threadIdx.x;
    int row = blockIdx.y * blockDim.y + threadIdx.y;
    if (row < job.padded_height && column < job.padded_width) write_pixel(&job, row, column);
}
#endif
