# The sandbox that E2B's code interpreter SDKs ask for, as the template code-interpreter-v1.
FROM python:3.13-slim

RUN apt-get update && apt-get install -y --no-install-recommends nodejs && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir matplotlib==3.11.2 pandas==3.1.2
RUN id user || useradd --create-home --shell /bin/bash user
# The OpenAI Agents SDK works here.
RUN mkdir -p /workspace && chown user /workspace
COPY server.py context.py charts.py kernel.py kernel.js kernel.sh /opt/interpreter/

USER user
WORKDIR /home/user
# Without its cache of fonts, each sandbox's first chart would take seconds.
RUN python3 -c "import matplotlib.pyplot"
CMD ["python3", "/opt/interpreter/server.py"]
