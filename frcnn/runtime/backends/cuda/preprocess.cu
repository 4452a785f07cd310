// Resizes, normalises and pads one frame: the operations of ../../preprocess.py, in order.
// This is also plain C, so that the two can be compared bit for bit without a GPU.

#ifdef __CUDACC__
#define FUNCTION static __device__ __forceinline__
#else
#define FUNCTION static
#endif

// kernel.py lays out the same fields.
typedef struct {
    const unsigned char *pixels;
    void *image;  // float (channels, padded_height, padded_width), unless only_copies
    int *size;    // receives (resized_height, resized_width)
    long long row_stride, column_stride, band_offsets[4];  // in bytes
    int height, width, resized_height, resized_width, padded_height, padded_width;
    int channels, is_16_bit;
    int only_copies;  // for a standalone graph: image is uint8 (height, width, channels)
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

FUNCTION void copy_pixel(const Job *job, int row, int column) {
    unsigned char *pixel = (unsigned char *)job->image + (row * job->width + column) * job->channels;
    for (int c = 0; c < 4 && c < job->channels; c++) {
        int value = (int)sample(job, row, column, c);
        pixel[c] = job->is_16_bit ? (value + 128) / 257 : value;
    }
}

FUNCTION void resize_pixel(const Job *job, int row, int column) {
    int inside = row < job->resized_height && column < job->resized_width;
    Taps y = taps(row, job->height, job->resized_height);
    Taps x = taps(column, job->width, job->resized_width);
    for (int c = 0; c < 4 && c < job->channels; c++) {
        float value = 0.0f;
        if (inside) {
            float left = down_column(job, y, x.first, c), right = down_column(job, y, x.second, c);
            value = blend(left, right, x.weight) * job->gain[c] + job->bias[c];
        }
        ((float *)job->image)[(c * job->padded_height + row) * job->padded_width + column] = value;
    }
    if (row == 0 && column == 0) {
        job->size[0] = job->resized_height;
        job->size[1] = job->resized_width;
    }
}

FUNCTION void write_pixel(const Job *job, int row, int column) {
    job->only_copies ? copy_pixel(job, row, column) : resize_pixel(job, row, column);
}

#ifdef __CUDACC__
extern "C" __global__ void preprocess(const __grid_constant__ Job job) {
    int column = blockIdx.x * blockDim.x + threadIdx.x;
    int row = blockIdx.y * blockDim.y + threadIdx.y;
    if (row < job.padded_height && column < job.padded_width) write_pixel(&job, row, column);
}
#endif
