image: busybox:1.37
shell: sh
greeting: hello
