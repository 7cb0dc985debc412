/* The capture of one graph in the global mode, and the calls that spoil it. Nothing is recorded. */
#include "double.h"

static CUstream captured;
static bool spoiled;
static __thread CUstreamCaptureMode own_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool is_captured(CUstream stream) { return stream == captured; }

CUresult spoil_capture(void) {
    spoiled |= captured != NULL;
    return captured ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

CUresult check_capture(void) {
    return own_mode == CU_STREAM_CAPTURE_MODE_RELAXED ? CUDA_SUCCESS : spoil_capture();
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    ENTER(INIT);
    REQUIRE(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
    CUstreamCaptureMode before = own_mode;
    own_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    ENTER(CONTEXT);
    TRY(resolve(&stream));
    REQUIRE(!captured && mode == CU_STREAM_CAPTURE_MODE_GLOBAL, NOT_SUPPORTED);
    captured = stream;
    spoiled = false;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    ENTER(CONTEXT);
    REQUIRE(is_captured(stream), ILLEGAL_STATE);
    captured = NULL;
    *graph = NULL;
    return spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    ENTER(CONTEXT);
    TRY(resolve(&stream));
    *status = is_captured(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}
