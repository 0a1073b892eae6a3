// Set cb_eval in llama_context_params to `dump`, make a folder named dump, and decode one short batch.
// llama_cpp_trace.py turns the files into a trace.

#include <fstream>
#include <regex>
#include <vector>

#include "ggml-backend.h"

static bool dump(ggml_tensor * t, bool ask, void *) {
    static const std::regex names(R"((hc_\w+|(attn|kda|ffn|engram|l)_out|l_last|h_nextn)(-\d+)?)");
    const bool wanted = t->type == GGML_TYPE_F32 && ggml_is_contiguous(t) && std::regex_match(t->name, names);
    if (ask) return wanted;
    if (wanted) {
        std::vector<char> data(ggml_nbytes(t));
        ggml_backend_tensor_get(t, data.data(), 0, data.size());
        std::ofstream(std::string("dump/") + t->name + ".bin", std::ios::binary).write(data.data(), data.size());
    }
    return true;
}
