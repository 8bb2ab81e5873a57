x-program: &program
  build:
    context: ../..
    dockerfile: examples/containers/Dockerfile
  user: "1000:1000"
  network_mode: none
  restart: unless-stopped
  environment:
    ZEROLINK_DIR: /run/zerolink
  volumes:
    - zerolink:/run/zerolink

services:
  model:
    <<: *program
    command: [python, program.py, model]
  client:
    <<: *program
    command: [python, program.py, client]

volumes:
  # A service's own `tmpfs:` would not do: each container gets a separate one.
  zerolink:
    driver_opts:
      type: tmpfs
      device: tmpfs
      o: size=2g,mode=1777
