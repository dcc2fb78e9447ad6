services:
  main:
    depends_on: [notes]
  notes:
    image: registry.test/bash:1
    command: [sh, -c, "httpd -p 80 -h /tmp; nc -l -p 7000 >/tmp/note; sleep 9999"]
