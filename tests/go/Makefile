.PHONY: all franz lint
all:
	go build -o worker .

franz:
	go build -o franz/member ./franz

lint:
	go vet ./...
