# One image for the head, the server and the workers. PyTorch's wheels bring CUDA, so it serves GPU workers too.
FROM python:3.14-slim

# A value of uv's --torch-backend, such as cpu. By default, torch comes from PyPI.
ARG TORCH_BACKEND

WORKDIR /opt/ghostgraft
COPY . .
# ultralytics requires opencv-python, which needs libGL. The headless build replaces it, and needs no system library.
RUN pip install --no-cache-dir --only-binary :all: --constraint constraints.txt uv \
    && echo opencv-python | uv pip install --system --no-cache --compile-bytecode \
        --only-binary :all: --no-binary ghostgraft --constraints constraints.txt \
        ${TORCH_BACKEND:+--torch-backend=$TORCH_BACKEND} \
        --excludes - opencv-python-headless '.[search,openvino]' \
    && useradd --create-home ghostgraft \
    && install --directory --owner ghostgraft /srv/runs /srv/secrets /srv/cache /srv/data

USER ghostgraft
WORKDIR /srv
CMD ["ghostgraft", "--help"]
