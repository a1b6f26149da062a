# docker build -f deploy/router.Dockerfile -t reprise-router deploy
FROM python:3.15-slim
RUN pip install --no-cache-dir smg==1.13.0
ENV HF_HUB_OFFLINE=1
USER 10001:10001
ENTRYPOINT ["python", "-m", "smg.launch_router"]
